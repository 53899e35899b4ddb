"""Image files in a folder for each class."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.formats.arrays.source import Arrays
from jaxdata.formats.loose_files import LooseFiles, members_of
from jaxdata.formats.sharded import OBJECT_ROW
from jaxdata.formats.side_by_side import Zipped
from jaxdata.indices import Array, Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.archive import LITTER, Archive, archive_at
from jaxdata.storage.file import File, LocalFile, StorageOptions
from jaxdata.storage.files import Files, expand, is_remote_folder
from jaxdata.storage.urls import is_url, scrubbed
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.splits import Splits

_EXTENSIONS = "jpg jpeg jpe jfif png webp gif bmp ppm pgm tif tiff jp2 avif"
IMAGE_NAME = re.compile(rf"\.({_EXTENSIONS.replace(' ', '|')})$", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)\.")
# Its groups are the kinds of split.
_SPLIT = re.compile(
    r"(?i)(?:.*[-_ ])?(?:(train(?:ing)?)|(val(?:id(?:ation)?)?|dev|eval)|(test(?:ing)?))"
    r"[-_ ]?(?:set|data|images|\d*)"
)


def image_folder(
    files: Files, *, classes: Sequence[str] | None = None, storage_options: StorageOptions = None
) -> Any:
    """The encoded images in a folder per class, as "image" and "label". See `decode_images`.

    It gives a `Dataset`, or for a folder of splits such as train/ and val/, `Splits`.

    Args:
        files: The folder that holds the class folders: local, a URL, or a zip archive. Or a glob
            or a list of image files, each of which lies in its class's folder.
        classes: The class names, in the order of their labels. By default they are the sorted
            names of the folders that hold images or are empty.
        storage_options: Settings for the file system of a URL.

    Examples:
        >>> import os
        >>> from PIL import Image
        >>> for name in ("cat", "dog"):
        ...     os.makedirs(f"pets/{name}")
        ...     Image.new("RGB", (40, 30)).save(f"pets/{name}/1.png")
        >>> pets = jd.image_folder("pets")
        >>> pets.classes, pets.to_numpy()["label"].tolist()
        (('cat', 'dog'), [0, 1])
    """
    # A set's order differs from process to process.
    given = sorted(classes) if isinstance(classes, set | frozenset) else classes
    if given is not None and (isinstance(given, str) or len(set(given)) < len(given)):
        raise ValueError(f"classes must be a list of distinct folder names, not {classes!r}.")
    (tree, root), shown = _tree_at(files, storage_options), scrubbed(repr(files))
    if root is None:
        ends = [path.split("/")[-2:] for path in tree.paths]
        found = [(n, end[0]) for n, end in enumerate(ends) if _is_image("/".join(end))]
        is_list = not isinstance(files, str | os.PathLike | set | frozenset)
        names = sorted({name for _, name in found}) if given is None else given
        return _labelled(tree, found, names, shown, keeps_order=is_list)
    whole = _Folder.unwrapped(tree, root, given or ())
    if copy := whole.repeated_in(tree):
        raise ValueError(
            f"The folder {copy!r} in {shown} has the same folders as lie beside it, so it looks "
            "like a copy of the data. Add it to the path, or remove it."
        )
    if set(whole.filled) <= set(given or ()) or not (splits := _splits(whole.filled)):
        return _labelled(tree, whole.images, whole.classes if given is None else given, shown)
    train = _Folder.unwrapped(tree, f"{whole.root}{splits[0]}/", given or ())
    known = train.classes if given is None else given
    others = {name: _Folder.unwrapped(tree, f"{whole.root}{name}/", known) for name in splits[1:]}
    parts = {splits[0]: train, **others}
    if not any(part.images for part in parts.values()):
        raise FileNotFoundError(
            f"{shown} holds the splits {splits}, and they have no class folders. Read the images "
            f"with jd.files, or if those are the classes, pass classes={whole.filled}."
        )
    # Those of the training split come first, so its labels are the same when it is opened alone.
    # A lone folder in another, such as test/images/, holds those that have no label.
    labelled = [train, *(part for part in others.values() if len(part.classes) > 1)]
    names = list(dict.fromkeys(name for part in labelled for name in part.classes))
    opening = partial(_labelled, tree, classes=names if given is None else given)
    return Splits(
        {name: partial(opening, part.images, shown=f"{name}/") for name, part in parts.items()}
    )


class _Tree(NamedTuple):
    """Files, wherever they lie. The paths of folders, which may be among them, end with "/"."""

    paths: list[str]
    # Gives the files at some places in `paths`, or for an archive a source that reads them.
    pick: Callable[[list[int]], list[File] | Source]


class _Folder(NamedTuple):
    """A folder's images, as places in a tree and class names, and the class folders."""

    root: str
    images: list[tuple[int, str]]
    filled: list[str]
    classes: list[str]

    @classmethod
    def at(cls, tree: _Tree, root: str) -> "_Folder":
        images, folders, used = [], set(), set()
        for number, path in enumerate(tree.paths):
            name, slash, rest = path[len(root) :].partition("/")
            if slash and path.startswith(root) and _is_visible(name):
                folders.add(name)
                if rest and not rest.endswith("/") and _is_visible(rest):
                    used.add(name)
                    images += [(number, name)] if IMAGE_NAME.search(rest) else []
        filled = {name for _, name in images}
        # A folder with other files, such as annotations, is no class. An empty one is.
        return cls(root, images, sorted(filled), sorted(filled | (folders - used)))

    @classmethod
    def unwrapped(cls, tree: _Tree, root: str, classes: Sequence[str]) -> "_Folder":
        """Goes down through lone folders. Each zipping and unpacking may have added one."""
        folder = cls.at(tree, root)
        if len(folder.filled) != 1 or (name := folder.filled[0]) in classes:
            return folder
        inner = cls.at(tree, f"{root}{name}/")
        # Beside empty folders, one with a single folder inside is a class, as in cat/images/.
        is_class = len(folder.classes) > 1 and len(inner.filled) == 1
        is_split = _SPLIT.fullmatch(name) and name not in root.split("/")
        is_wrapper = 2 * len(inner.images) > len(folder.images) and not (is_class or is_split)
        return cls.unwrapped(tree, inner.root, classes) if is_wrapper else folder

    def repeated_in(self, tree: _Tree) -> str | None:
        """The path of a folder that holds the same folders as this one, as many uploads have."""
        inside: dict[str, set[str]] = {}
        for number, name in self.images:
            *folders, _ = tree.paths[number][len(self.root) :].split("/", 2)
            inside.setdefault(name, set()).update(folders[1:])
        for name, held in inside.items():
            if len(held) > 1 and name not in held and inside.keys() == held | {name}:
                return self.root + name
        return None


def _is_visible(path: str) -> bool:
    return not (_HIDDEN.search(path) or LITTER.search(path))


def _is_image(path: str) -> bool:
    return bool(IMAGE_NAME.search(path)) and _is_visible(path)


def _splits(folders: list[str]) -> list[str]:
    """The folders, the training split's first, if they are splits. A class may be called train."""
    kinds = {name: found.lastindex for name in folders if (found := _SPLIT.fullmatch(name))}
    are_several = len(set(kinds.values())) > 1 or len(folders) == 1
    are_splits = are_several and 2 * len(kinds) > len(folders)
    return sorted(folders, key=lambda name: kinds.get(name) or 4) if are_splits else []


def _tree_at(files: Files, options: StorageOptions) -> tuple[_Tree, str | None]:
    """What `files` stands for, and how the paths in its folder start. A glob or a list has none."""
    text = os.fspath(files) if isinstance(files, str | os.PathLike) else ""
    root = os.path.expanduser(text.removeprefix("file://"))
    if os.path.isdir(root):
        paths = list(_paths_below(root, "", ()))
        return _Tree(paths, partial(_on_disk, os.path.abspath(root), paths)), ""
    if text and (inside := archive_at(text, options)):
        return _archived(*inside)
    root = root.rstrip("/")
    is_folder = is_url(root) and not IMAGE_NAME.search(root) and is_remote_folder(root, options)
    found = expand(f"{root}/*/**/*" if is_folder else files, options, whole=False)
    paths, pick = [file.plain_path for file in found], partial(_picked, found)
    if not is_folder:
        return _Tree(paths, pick), None
    from jaxdata.storage.remote import Remote

    depth = len(re.findall("[^/]+", root))
    paths = ["/".join(re.findall("[^/]+", path)[depth:]) for path in paths]
    # A listing of files misses the empty classes, here and in the splits.
    folders = Remote.of(root, options).folders
    names = folders(root)
    names += [f"{a}/{b}" for a in names if _SPLIT.fullmatch(a) for b in folders(f"{root}/{a}")]
    return _Tree(paths + [f"{name}/" for name in names], pick), ""


def _archived(archive: Archive, inner: str) -> tuple[_Tree, str | None]:
    held = archive.below(inner)
    numbers = np.array(list(held.values())) if held else archive.find("", [inner or "**"])
    paths = list(held) or [f"{archive.file.path}/{archive.names[number]}" for number in numbers]
    return _Tree(paths, partial(_in_archive, archive, numbers)), "" if held else None


def _on_disk(root: str, paths: list[str], places: list[int]) -> list[File]:
    return [LocalFile.at(os.path.join(root, paths[place])) for place in places]


def _picked(files: list[File], places: list[int]) -> list[File]:
    return [files[place] for place in places]


def _in_archive(archive: Archive, numbers: Indices, places: list[int]) -> Source:
    return members_of(archive, numbers[places])


def _paths_below(folder: str, start: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    """Follows links, but not round a loop. Unlike a glob, it raises on a folder it cannot list."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    yield start
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in visible:
        if entry.is_dir():
            yield from _paths_below(entry.path, f"{start}{entry.name}/", (*ancestors, real))
        else:
            yield start + entry.name


def _labelled(
    tree: _Tree,
    images: list[tuple[int, str]],
    classes: Iterable[str],
    shown: str,
    keeps_order: bool = False,
) -> Dataset:
    if not images:
        raise FileNotFoundError(
            f"Found no image in a class folder of {shown}. The layout is "
            f"FOLDER/cat/1.jpg, FOLDER/dog/2.png, with these extensions: {_EXTENSIONS}. "
            'For images without classes, use jd.files, or pass a glob such as "FOLDER/*".'
        )
    label_of = {name: label for label, name in enumerate(classes)}
    if unknown := sorted({name for _, name in images} - label_of.keys()):
        if all(name == unknown[0] for _, name in images):
            raise FileNotFoundError(
                f"All images of {shown} lie in {unknown[0]!r}, which is none of the classes. Read "
                "them without labels with jd.files, or pass classes= with that name."
            )
        raise ValueError(
            f"The folders {unknown[:5]} hold images, and are not in classes. Add them, or name "
            'the wanted ones in a glob such as "photos/{cat,dog}/*".'
        )
    keys = [(label_of[name], tree.paths[number]) for number, name in images]
    order = sorted(range(len(images)), key=keys.__getitem__)
    rows = images if keeps_order else [images[place] for place in order]
    labels, names = np.array([label_of[name] for _, name in rows], np.int32), tuple(label_of)
    if isinstance(files := tree.pick([place for place, _ in rows]), Source):
        return SourceDataset(Zipped({"image": files, "label": Arrays(labels, names)}))
    is_sorted = not keeps_order or order == list(range(len(order)))
    return ImageFolder(files, labels, names, None if is_sorted else np.array(order)).dataset()


class ImageFolder(LooseFiles):
    """Files with labels. `sorting` is the order by label and path, if they are in another."""

    def __init__(
        self, files: Sequence[File], labels: Array, classes: tuple[str, ...], sorting: Array | None
    ) -> None:
        super().__init__(files)
        self.classes, self.labels, self._sorting = classes, labels, sorting

    @cached_property
    def spec(self) -> Any:
        return {"image": OBJECT_ROW, "label": jax.ShapeDtypeStruct((), np.int32)}

    def read(self, request: Request) -> Batch:
        return {"image": super().read(request), "label": self.labels[request.indices]}

    def key(self) -> tuple[Any, ...]:
        return "image_folder-1", self.labels

    def row_key(self) -> Any:
        # Release 0.2.0 sorted lists. Its states would take equally large files for the same rows.
        return [self._lengths, self.labels, *([] if self._sorting is None else [self._sorting])]

    def select_columns(self, columns: Sequence[str]) -> Source:
        return self if "image" in columns else _Labels([self])

    def describe(self) -> str:
        return "image_folder"


class _Labels(View):
    """A folder's labels alone, for which no file is opened."""

    child: ImageFolder
    lookahead = 0

    def read(self, request: Request) -> Batch:
        return {"label": self.child.labels[request.indices]}

    def prefetch(self, request: Request) -> None:
        pass

    def key(self) -> tuple[Any, ...]:
        return ("labels-1",)
