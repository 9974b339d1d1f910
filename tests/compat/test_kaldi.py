import itertools

import pytest
import torch
from torch.testing import assert_close

from sparseconv.compat import kaldi

PROTOTYPE = (
    "<AveragePooling2DComponent> <InputDim> 40 <OutputDim> 12 <PoolYStep> 1 <FmapXLen> 5 "
    "<PoolXLen> 3 <FmapYLen> 4 <PoolYLen> 2 <PoolXStep> 2"
)
TEXT = (
    "<AveragePooling2DComponent> 12 40 \n<FmapXLen> 5 <FmapYLen> 4 <PoolXLen> 3 <PoolYLen> 2 "
    "<PoolXStep> 2 <PoolYStep> 1 <!EndOfComponent> \n"
)
BINARY = (
    b"\0B<AveragePooling2DComponent> \4\x0c\0\0\0\4\x28\0\0\0<FmapXLen> \4\5\0\0\0"
    b"<FmapYLen> \4\4\0\0\0<PoolXLen> \4\3\0\0\0<PoolYLen> \4\2\0\0\0<PoolXStep> \4\2\0\0\0"
    b"<PoolYStep> \4\1\0\0\0<!EndOfComponent> "
)


@pytest.mark.parametrize(
    "data",
    [
        PROTOTYPE,
        f"<NnetProto>\n{PROTOTYPE}\n</NnetProto>\n",
        TEXT,
        TEXT.replace("<!EndOfComponent>", "").replace("AveragePooling2DC", "averagepooling2dc"),
        TEXT.replace("\n", "\r\n").replace(" ", "\t").encode("utf-8-sig"),
        f"<Nnet> \n{TEXT}</Nnet> \n",
        BINARY,
        BINARY[2:-18],
        b"\0B<Nnet> " + BINARY[2:] + b"</Nnet> ",
    ],
)
def test_every_form_reads_alike_and_writes_back(data):
    module = kaldi.loads(data)
    assert (kaldi.dumps(module), kaldi.dumps(module, binary=True)) == (TEXT, BINARY)


@pytest.mark.parametrize("frames", [0, 3])
def test_values_and_gradients_by_loops(backend, frames):
    x, upstream = torch.randn(frames, 5, 4, 2), torch.randn(frames, 2, 3, 2)
    x[:, :3] = 0
    pooled, grad, covers = torch.zeros_like(upstream), torch.zeros_like(x), torch.zeros(5, 4, 1)
    for m, n, i, j in itertools.product(range(2), range(3), range(3), range(2)):
        pooled[:, m, n] += x[:, 2 * m + i, n + j] / 6
        grad[:, 2 * m + i, n + j] += upstream[:, m, n] / 6
        covers[2 * m + i, n + j] += 1
    matrix = x.flatten(1).requires_grad_()
    y = kaldi.loads(TEXT)(matrix)
    y.backward(upstream.flatten(1))
    assert_close([y, matrix.grad], [pooled.flatten(1), (grad / covers).flatten(1)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "cut short"),
        (TEXT[:-8], "cut short, inside"),
        pytest.param("a" * 9999, "starts 'a{40}' is too long", id="long"),
        (b"\xff\xfe", "expected <AveragePooling2DComponent>"),
        ("<Sigmoid> 4 4", "found '<Sigmoid>'"),
        (PROTOTYPE + " <Scale> 2", "unknown token '<Scale>'"),
        (PROTOTYPE + " <PoolXLen> 3", "<PoolXLen> is given twice"),
        (PROTOTYPE.replace("<FmapXLen> 5", "<FmapXLen>"), "<FmapXLen> needs an integer"),
        (PROTOTYPE.replace("<FmapXLen> 5", "<FmapXLen> 5.0"), "followed by '5.0'"),
        (PROTOTYPE.replace("<FmapXLen> 5", ""), "has no <FmapXLen>"),
        (PROTOTYPE.replace("XStep> 2", "XStep> 0"), "<PoolXStep> must be from 1"),
        (PROTOTYPE.replace("XStep> 2", "XStep> 3"), "do not tile <FmapXLen> 5"),
        (PROTOTYPE.replace("YLen> 2", "YLen> 5"), "do not tile <FmapYLen> 4"),
        (PROTOTYPE.replace("XLen> 3", "XLen> 1"), "leave gaps"),
        (PROTOTYPE.replace("40", "41"), "<InputDim> 41 is no multiple"),
        (PROTOTYPE.replace("12", "18"), "<OutputDim> is 18.* make 12"),
        (TEXT.replace("<FmapYLen>", "<Fmap>"), "expected <FmapYLen>, but found '<Fmap>'"),
        (f"<Nnet> {TEXT}", "ends before </Nnet>"),
        (f"<Nnet> {TEXT}<Sigmoid> 12 12 </Nnet>", "found '<Sigmoid>' after"),
    ],
)
def test_the_error_names_the_cause(data, message):
    with pytest.raises(ValueError, match=message):
        kaldi.loads(data)


def test_a_binary_file_cut_anywhere_says_so():
    for length in set(range(2, len(BINARY))) - {BINARY.index(b"<!")}:
        with pytest.raises(ValueError, match="cut short"):
            kaldi.loads(BINARY[:length])
