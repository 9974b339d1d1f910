"""Labelling one file, and writing its copy and its DTM."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...io import PointCloud, fields, geotiff
from ...io.errors import explained
from ...io.files import destination, identity, real
from ...io.formats import label_paths, stem_of
from ...io.las.editor import LasChanges
from ...io.source import open_cloud
from ...notices import notice
from ..classes import NOISE
from ..data.clouds import CloudReader
from ..data.scratch import ScratchFile, zeros_on_disk
from ..data.units import parse_crs
from ..ground.dtm import Dtm, raster_grid
from ..ground.surface import REACH
from ..model.network import Segmenter
from ..tiling.neighbours import FOREIGN, Buffer
from .code_mapping import CodeMapping
from .heights import Heights
from .inference import Prediction, Predictor, Report
from .options import PredictOptions
from .summary import NO_CODE, Summary, counted

CONFIDENCE = "confidence"
_SECOND_CONFIDENCE = "class_confidence"  # for a file whose own field holds whole numbers
HEIGHT = "HeightAboveGround"  # as PDAL names it
_PRESENT = np.dtype([("code", "i8"), ("stays", "?")])  # of each of the file's points


def open_for(model: Segmenter, path: Path, options: PredictOptions) -> CloudReader:
    """A file that is to be labelled, or to give a buffer."""
    source = open_cloud(path, options.columns)
    field = _field_of_codes(source.fields, source.label_field(options.label_field))
    needs_codes = options.keeps_some or (source.format.is_las and not options.label_field)
    return CloudReader(source, model.attributes, needs_codes, field, options.reading(model))


def raster_path(options: PredictOptions, name: Path) -> Path | None:
    """Where the DTM goes, if one is wanted, of the copy that has this path in its folder."""
    return (
        destination(options.dtm) / name.with_name(f"{stem_of(name)}.tif") if options.dtm else None
    )


def _field_of_codes(names: list[str], written: str) -> str | None:
    """Where a file's present codes are: in the field to be written, or else in a usual one."""
    usual = fields.find(names, "classification") or next(iter(fields.label_fields(names)), None)
    return written if written in names else usual


class Job:
    """A file and its labelled copy. Making one raises for what would fail after the work."""

    def __init__(
        self,
        model: Segmenter,
        source: Path,
        target: Path,
        mapping: CodeMapping,
        raster: Path | None,
    ) -> None:
        self._mapping, self._classes, options = mapping, model.classes, mapping.options
        self.reach = (
            REACH * model.voxel_size * mapping.needs_ground
        )  # It needs ground this far out.
        if identity(target) == identity(source):
            raise ValueError(f"{target} is the input itself; give the output another name")
        if real(target) in map(real, label_paths(source)):
            raise ValueError(
                f"{target} would be read as the true labels of {source}; write elsewhere"
            )
        self.reader = open_for(model, source, options)
        assert self.reader.source is not None
        self.file, self.target, self._options = self.reader.source, target, options
        self.field = self.file.label_field(options.label_field)
        crs = parse_crs(options.crs) if options.las14 and options.crs is not None else None
        self._changes = LasChanges(options.las14, crs)
        self.height = HEIGHT if options.height_above_ground else None
        self.probability = options.probability_field or (CONFIDENCE if options.confidence else None)
        try:
            self._check_output()
        except ValueError:
            is_default = options.confidence and not options.probability_field
            if not (is_default and fields.find(self.file.fields, CONFIDENCE)):
                raise
            self.probability = _SECOND_CONFIDENCE
            self._check_output()
        # Only a label field holds codes, and a research data set's prediction keeps none.
        present = self.file.empty.attributes.get(self.field)
        has_codes = present is not None and present.dtype.kind in "iuf"
        has_codes &= bool(fields.label_fields([self.field]))
        self._has_codes = has_codes and not self.file.is_for_scoring(target)
        self.raster = raster
        if raster:
            geotiff.library()
            box = np.zeros((2, 2)) if self.file.bounds is None else self.file.bounds[:, :2]
            raster_grid(self.reader.frame, box, options.dtm_cell)

    def run(
        self, predictor: Predictor, buffer: Buffer | None, report: Report, copies: bool = True
    ) -> Summary:
        """Writes the DTM if there is to be one, and the copy unless `copies` is false."""
        folder = self.target.parent
        folder.mkdir(parents=True, exist_ok=True)
        self._summary, self._dtype = Summary(self._classes), self._mapping.codes.dtype
        self._box = np.array([[np.inf] * 2, [-np.inf] * 2])  # of the points that the model sees
        with self.file.decoding_once(folder), closing(ScratchFile(_PRESENT, folder)) as present:
            parts = predictor.label(self.reader, buffer or (), report, partial(self._note, present))
            with closing(Heights(predictor, self._mapping, self.reader, buffer, folder)) as heights:
                with closing(parts):
                    results = self._labelled(parts, heights)
                report("measuring", 0, None)
                dtm = self._measure(results, heights)
            self._restore_codes(results, present)
            report("writing", 0, None)
            if copies:
                self.file.rewrite(self.target, results, self._changes)
        if self.raster and dtm:
            self.raster.parent.mkdir(parents=True, exist_ok=True)
            dtm.write(self.raster)
        return self._summary

    def _labelled(self, parts: Iterable[Prediction], heights: Heights) -> fields.Columns:
        """The columns to write, by their fields, but for what depends on heights."""
        results: fields.Columns = {}
        mapping, self._unmeasured = self._mapping, 0
        for part in parts:
            results = results or self._blank_results()
            is_own = part.records["row"] != FOREIGN
            own = slice(None) if is_own.all() else is_own
            rows = part.records["row"][own]
            results[self.field][rows] = mapping.codes_of(part)[own]
            if self.probability:
                results[self.probability][rows] = part.probabilities[own]
            if mapping.needs_ground:
                is_ground = mapping.is_ground(part.records, part.labels)
                waits = is_own & (~is_ground if self.height else mapping.is_split(part.labels))
                heights.add(part, is_ground, waits)
                self._unmeasured += int(waits.sum())
                if self.height:
                    results[self.height][rows[is_ground[own]]] = 0
        return results or self._blank_results()

    def _measure(self, results: fields.Columns, heights: Heights) -> Dtm | None:
        """Fills in what depends on heights, and returns the DTM if there is to be one."""
        dtm, codes = None, results[self.field]
        if self.raster and np.isfinite(self._box).all():
            dtm = Dtm(self.reader, self._box, self._options.dtm_cell, self.target.parent)
        elif self.raster:
            notice(f"{self.file.path} has no points to label, and so no DTM")
        for rows, found in heights.measured(dtm):
            codes[rows] = self._mapping.split(codes[rows], found)
            self._unmeasured -= len(rows)
            if self.height:
                results[self.height][rows] = found / self.reader.frame.up
        if self._unmeasured and self.height:
            count = f"{self._unmeasured:,} points"
            notice(f"{self.file.path}: {count} have no ground near, and no height")
        return dtm

    def _restore_codes(self, results: fields.Columns, present: ScratchFile) -> None:
        """Puts back the codes that are to stay, and counts them all."""
        start = 0
        for piece in present.pieces():
            rows, start = slice(start, start + len(piece)), start + len(piece)
            codes, before, stays = results[self.field][rows], piece["code"], piece["stays"]
            codes[stays] = before[stays]
            if self.probability:
                results[self.probability][rows][stays] = 0
            self._summary.add(before[~stays], codes[~stays])
            self._summary.kept.update(counted(before[stays]))

    def _check_output(self) -> None:
        if self.probability and fields.find([self.field], self.probability):
            raise ValueError(
                f"the classes and their probabilities cannot both go in {self.field!r}"
            )
        if self.height and fields.find([self.field, self.probability or ""], self.height):
            raise ValueError(f"the heights go in {self.height!r}, so nothing else can")
        highest = self._mapping.codes.max(keepdims=True).clip(max(NOISE) * self._options.mark_noise)
        samples = {self.field: highest}
        samples |= {self.probability: np.array([0.5], np.float32)} if self.probability else {}
        self.file.check_output(self.target, samples, self._changes)
        if self.height:
            try:
                no_height = np.array([np.nan], np.float32)
                self.file.check_output(
                    self.target, samples | {self.height: no_height}, self._changes
                )
            except ValueError as error:
                raise ValueError(
                    f"{error}; heights need a field of floats, or a new one"
                ) from error

    def _note(self, present: ScratchFile, chunk: PointCloud, hidden: NDArray[np.bool_]) -> None:
        """Adds a chunk's codes, and whether each is to stay."""
        entries = np.zeros(len(hidden), _PRESENT)
        entries["code"], field = NO_CODE, _field_of_codes(self.file.fields, self.field)
        if field and (self._has_codes or self._options.keeps_some or hidden.any()):
            with explained(str(self.file.path)):
                codes = chunk.labels(field)
            stays = hidden | self._options.stay(codes)
            if self._has_codes and not self._options.replace_unknown:
                is_unknown = self._mapping.are_unknown(codes) & ~stays
                self._summary.unknown.update(counted(codes[is_unknown]))
                stays |= is_unknown
            entries["code"] = codes if self._has_codes else np.where(stays, codes, NO_CODE)
            entries["stays"] = stays
            if not fields.holds(self._dtype, codes[stays]):
                self._dtype = np.dtype(np.int64)
        present.append(entries)
        if self.raster:
            places = chunk.points[np.isfinite(chunk.points).all(1) & ~hidden, :2]
            corners = np.concatenate([places, self._box[np.isfinite(self._box[:, 0])]])
            self._box = np.array([corners.min(0, initial=np.inf), corners.max(0, initial=-np.inf)])

    def _blank_results(self) -> fields.Columns:
        types = {self.field: self._dtype}
        types |= {name: np.dtype("f4") for name in (self.probability, self.height) if name}
        rows, folder = self.reader.rows, self.target.parent
        results = {name: zeros_on_disk(rows, dtype, folder) for name, dtype in types.items()}
        if self.height:
            results[self.height][:] = np.nan  # Hidden points have none.
        return results
