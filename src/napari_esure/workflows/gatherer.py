"""Gather the positions of one input into the result that they share, once the last of them is done.

The journal's entry for such a result lists the keys of the images in it. If a position fails, the result is written
with the others, and their parts are kept. A later run then makes only what is missing, and replaces the result.
"""

import shutil
from collections.abc import Sequence

from napari_esure.errors import InputError
from napari_esure.events import Task
from napari_esure.io.common import Part
from napari_esure.io.guard import Guard, Output, remove_abandoned
from napari_esure.workflows.destinations import BatchItem, SharedResult
from napari_esure.workflows.journal import make_key
from napari_esure.workflows.recipe import Recipe, WrittenResult


class Gatherer:
    """The making of one shared result. Call `start`, and then `add` for each item that it returns.

    Parameters
    ----------
    shared : SharedResult
        The result.
    items : sequence of BatchItem
        The positions that go into it, in their order.
    recipe : Recipe
        What the images of the batch share.
    has_all_positions : bool
        False if the input has further positions, which could not be opened.

    Attributes
    ----------
    written : list of WrittenResult
        The results of the positions, once the shared file holds them.
    """

    def __init__(
        self, shared: SharedResult, items: Sequence[BatchItem], recipe: Recipe, *, has_all_positions: bool
    ) -> None:
        self._shared = shared
        self._items = items
        self._recipe = recipe
        self._has_all_positions = has_all_positions
        self._key = make_key({"batch": recipe.key, "result": shared.name})
        self._path = recipe.folder / shared.name
        self._parts_folder = recipe.folder / shared.parts_folder
        self._output: Output | None = None
        self._earlier_keys: set[str] = set()  # those of the images that an earlier run has put into the result
        self._finished: dict[BatchItem, WrittenResult | None] = {}
        self.written: list[WrittenResult] = []

    def start(self, guard: Guard) -> Sequence[BatchItem]:
        """Claim the result's name, and return the items to be made: none, if an earlier run has made them all."""
        entry = None if guard.overwrite else self._recipe.journal.find(self._key)
        if entry is not None:
            items = {self._recipe.make_key(item, item.image.hash_contents()): item for item in self._items}
            if items.keys() == entry["jobs"].keys():
                self._finish(
                    [
                        WrittenResult(item, key, self._path, entry["jobs"][key], was_there=True)
                        for key, item in items.items()
                    ]
                )
                return []
            if items.keys() > entry["jobs"].keys():  # so replacing the result loses nothing
                self._earlier_keys = set(entry["jobs"])

        if self._earlier_keys:
            self._output = guard.claim(self._path, overwrite=True)
        else:
            self._output = self._recipe.claim_result(self._shared.name, guard)
        self._parts_folder.mkdir(exist_ok=True)
        remove_abandoned(self._parts_folder)
        return self._items

    def add(self, item: BatchItem, result: WrittenResult | None) -> Task[None]:
        """Take note of a position, whose `result` is None if it failed. After the last one, write the shared file."""
        self._finished[item] = result
        if len(self._finished) < len(self._items):
            return
        results = [result for result in map(self._finished.get, self._items) if result is not None]
        jobs = {result.key: result.job for result in results}
        if not jobs.keys() >= self._earlier_keys:
            raise InputError(f"{self._path} is kept as it was, since a position in it could not be made again.")
        if jobs.keys() > self._earlier_keys:
            assert self._output is not None
            output = self._recipe.journal.note_when_written(self._output, self._key, {"jobs": jobs})
            parts = [self._describe_part(result) for result in results]
            yield from self._shared.container.gather(output, parts, item.image.address.file)
        self._finish(results)

    def _describe_part(self, result: WrittenResult) -> Part:
        position = result.item.image.address.position
        assert position is not None
        path = self._recipe.folder / result.item.name_part(result.key)
        return Part(path, position.name, self._shared.container.find_address(position))

    def _finish(self, results: list[WrittenResult]) -> None:
        self.written = results
        if self._has_all_positions and len(results) == len(self._items):
            shutil.rmtree(self._parts_folder, ignore_errors=True)  # a failure only wastes disk space
