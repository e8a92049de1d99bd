"""Which 16-byte accesses the addresses and strides of a pass's tensors allow."""

from vcollect._backend.layout import Strides
from vcollect._backend.native.cuda.kernels import full_pack
from vcollect._backend.native.work import Work


class Alignment:
    def __init__(self, work: Work) -> None:
        variant, layout = work.variant, work.layout
        self._layout, self._sizes, self._pack = layout, variant.itemsizes, full_pack(variant)
        self._inputs = len(variant.input_types)
        self._uniform = {t for t, name in enumerate(variant.input_types) if name == "uniform"}
        self._starts = {
            t: address // self._sizes[t] for t, address in enumerate(work.addresses) if address is not None
        }

    def is_dense(self) -> bool:
        """Whether the elements of a pack are adjacent in every tensor, and the same one in a uniform one."""
        layout = self._layout
        if 1 < layout.columns < self._pack:
            return False
        steps = [strides.column if layout.columns > 1 else strides.step for strides in layout.strides]
        return all(steps[t] == (t not in self._uniform) for t in self._starts)

    def is_aligned(self, pack: int) -> bool:
        """Whether every pack is on a boundary, counted from the start of a row or from the first column."""
        layout = self._layout
        extent = layout.columns if layout.columns > 1 else layout.length
        return extent % pack == 0 and self._offsets_fit(pack, 0, 0, Strides(0, 0, (0,) * layout.ndim))

    def all_have_same_alignment(self) -> bool:
        """Whether each line is as far from a boundary in every tensor as in the narrowest input."""
        return self._same_alignment(0, min(range(self._inputs), key=self._sizes.__getitem__))

    def outputs_have_same_alignment(self) -> bool:
        """The same among the outputs alone, of which RowWalk::lead takes the last."""
        return self._same_alignment(self._inputs, max(self._starts))

    def _same_alignment(self, first: int, lead: int) -> bool:
        return self._offsets_fit(self._pack, first, self._starts[lead], self._layout.strides[lead])

    def _offsets_fit(self, pack: int, first: int, lead_start: int, lead: Strides) -> bool:
        """Whether the tensors from `first` on differ from the lead by whole vectors, on every line."""
        for t, start in self._starts.items():
            strides = self._layout.strides[t]
            offsets = [start - lead_start, strides.step if self._layout.columns > 1 else 0]
            offsets += [own - other for own, other in zip(strides.line, lead.line, strict=True)]
            vector = min(pack, 16 // self._sizes[t])
            if t >= first and t not in self._uniform and any(offset % vector for offset in offsets):
                return False
        return True
