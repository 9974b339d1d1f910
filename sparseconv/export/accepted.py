"""The torch operators that a model may use, by the names that torch traces them under.

The tests compare each with torch in ONNX Runtime, at zeros, extremes, NaN, ties and empty input,
and `corrections` redefines those that differed. Any other operator is refused, since nothing has
shown that its graph is right. A name stands for its overloads and its in-place form.
"""

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

_NAMES = {
    "arithmetic": """
        abs absolute acos acosh add addcdiv addcmul arccos arccosh arcsin arcsinh arctan arctan2
        arctanh asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min clip cos cosh deg2rad div
        divide erf exp exp2 expm1 fix float_power floor floor_divide fmod frac heaviside ldexp lerp
        log log10 log1p log2 logaddexp logit max maximum minimum mul multiply nan_to_num neg
        negative positive pow rad2deg reciprocal remainder round rsqrt rsub sgn sign signbit sin
        sinc sinh special_erf special_exp2 special_expit special_expm1 special_log1p special_logit
        special_round special_sinc special_xlogy sqrt square sub subtract tan true_divide trunc
        xlogy
    """,
    "comparisons, bits and types": """
        bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor clone
        contiguous detach eq full_like ge greater greater_equal gt isclose isfinite isinf isnan
        isneginf isposinf le less less_equal logical_and logical_not logical_or logical_xor lt
        masked_fill ne new_full not_equal to type_as where __and__ __iand__ __ilshift__ __ior__
        __irshift__ __ixor__ __lshift__ __or__ __rshift__ __xor__ _assert_tensor_metadata
    """,
    "activations": """
        alpha_dropout celu dropout elu feature_alpha_dropout feature_dropout gelu glu hardshrink
        hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax mish prelu relu relu6 selu
        sigmoid silu softmax softplus softshrink special_log_softmax special_softmax tanh threshold
    """,
    "reductions": """
        all amax amin aminmax any argmax argmin binary_cross_entropy
        binary_cross_entropy_with_logits broadcast_tensors cdist cosine_similarity count_nonzero
        cross_entropy_loss cumsum diff dist expand_as huber_loss kl_div l1_loss linalg_matrix_norm
        linalg_norm linalg_vector_norm logsumexp mean min mse_loss nanmean nansum nll_loss_nd
        pairwise_distance prod smooth_l1_loss special_logsumexp std std_mean sum trace var var_mean
    """,
    "sorting": """
        argsort argwhere bincount bucketize msort nonzero nonzero_numpy one_hot sort topk
        unique_consecutive unique_dim _unique2
    """,
    "indexing": """
        embedding gather index index_add index_copy index_fill index_put index_reduce index_select
        masked_scatter narrow narrow_copy new_zeros scatter scatter_add scatter_reduce select
        select_scatter slice slice_scatter take take_along_dim
    """,
    "shapes and sizes": """
        adjoint alias arange atleast_1d atleast_2d atleast_3d block_diag broadcast_to cartesian_prod
        cat chunk column_stack concat concatenate copy diag diag_embed diagonal dstack empty
        empty_like expand eye fill flatten flip fliplr flipud full hann_window hsplit hstack item
        kron lift_fresh_copy linspace logspace matrix_H meshgrid mH moveaxis movedim mT new_empty
        new_ones normal numpy_T ones ones_like permute rand rand_like randint randint_like randn
        randn_like ravel repeat repeat_interleave reshape reshape_as roll rot90 row_stack
        scalar_tensor split split_with_sizes squeeze stack swapaxes swapdims sym_size t tensor_split
        tile transpose tril tril_indices triu triu_indices unbind unflatten unfold unsqueeze view
        view_as vsplit vstack zero zeros zeros_like _assert_scalar _local_scalar_dense _to_copy
        _unsafe_view math.ceil math.floor math.trunc operator.abs operator.add operator.and_
        operator.eq operator.floordiv operator.ge operator.getitem operator.gt operator.le
        operator.lt operator.mod operator.mul operator.ne operator.neg operator.or_ operator.pow
        operator.sub operator.truediv torch.cond torch.sym_float torch.sym_ite torch.sym_max
        torch.sym_min torch.sym_not torch.sym_sum torch.wrap_with_autocast
        torch.wrap_with_set_grad_enabled
    """,
    "dense layers": """
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d addbmm addmm addmv addr affine_grid_generator
        avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bilinear bmm channel_shuffle col2im
        constant_pad_nd conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
        convolution cross det dot einsum grid_sampler group_norm gru gru_cell im2col inner
        instance_norm layer_norm linalg_cross linalg_det linalg_matmul linalg_multi_dot
        linalg_vecdot linear lstm lstm_cell matmul max_pool1d max_pool1d_with_indices max_pool2d
        max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d mm mv outer pad
        pixel_shuffle pixel_unshuffle reflection_pad2d replication_pad2d rms_norm rnn_relu
        rnn_relu_cell rnn_tanh rnn_tanh_cell scaled_dot_product_attention tensordot
        upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d upsample_trilinear3d vdot _upsample_bicubic2d_aa
        _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d _weight_norm
    """,
    "complex numbers": "complex imag polar real view_as_complex view_as_real",
}
ACCEPTED = {kind: frozenset(names.split()) for kind, names in _NAMES.items()}
# Only these have been compared on complex tensors.
ON_COMPLEX = frozenset(
    ["add", "imag", "mul", "real", "reshape", "slice", "sub", "view", "view_as_real"]
)
# These only tell the tracer of a size's range, and compute nothing.
_HINTS = frozenset(["sym_constrain_range", "sym_constrain_range_for_size"])


def name_of(target: Any) -> str:
    """Such as "add" for `aten.add_.Tensor`, and "operator.add" for Python's sum of two sizes."""
    if hasattr(target, "overloadpacket"):
        name = target.overloadpacket.__name__
        name = name if name.endswith("__") else name.removesuffix("_")
        return (
            name
            if target.namespace in ("aten", "sparseconv_export")
            else f"{target.namespace}::{name}"
        )
    return f"{target.__module__.lstrip('_').partition('.')[0]}.{target.__name__}"


def needed_calls(program: torch.export.ExportedProgram) -> Iterator[Node]:
    """The calls that the results may depend on, in the program and in its branches."""
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            needed: dict[Node, None] = {}
            for node in reversed(module.graph.nodes):
                is_pure = hasattr(node.target, "overloadpacket") and not node.is_impure()
                if not is_pure or any(user in needed for user in node.users):
                    needed[node] = None
            yield from (node for node in reversed(needed) if node.op == "call_function")


def refuse_other_operators(program: torch.export.ExportedProgram, own: Container[Any]) -> None:
    accepted = _HINTS.union(*ACCEPTED.values())
    for node in needed_calls(program):
        if node.target in own:
            continue
        name, operands = (
            name_of(node.target),
            [each.meta.get("val") for each in node.all_input_nodes],
        )
        is_complex = any(isinstance(each, torch.Tensor) and each.is_complex() for each in operands)
        if name not in (ON_COMPLEX if is_complex else accepted):
            what = f"{name} of complex numbers" if is_complex else name
            raise NotImplementedError(
                f"{what} has no form in standard operators that is known to give torch's values"
            )
