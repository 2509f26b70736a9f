"""The images that a value holds, at any depth, and the forms in which others read them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from pipeline.images.kinds import has_image_suffix
from pipeline.images.parts import is_image_part
from pipeline.records.images import Image
from pipeline.records.messages import Message, parts_of
from pipeline.records.values import Columns, Value

T = TypeVar("T")


def images_in(value: object) -> list[Image]:
    """In order, and as often as each is there."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [image for each in value if type(each) is not str for image in images_in(each)]
    return [value] if isinstance(value, Image) else []


def distinct(images: Iterable[Image]) -> list[Image]:
    """Each once under each of its names."""
    return list({(image, image.name): image for image in images}.values())


def with_images(value: T, change: Callable[[Image], Value]) -> T:
    """A copy of the value, in which each image is changed."""
    return with_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, Image) else leaf)


def by_content(value: T, labels: dict[str, str]) -> T:
    """A copy that is equal for a renamed image. A text that is an image's name, as the column
    `path` is, stands for that image too. `labels` is from `labels_of`."""

    def labelled(leaf: object) -> object:
        if isinstance(leaf, Image):
            return leaf.id
        return labels.get(leaf, leaf) if isinstance(leaf, str) else leaf

    return with_leaves(value, labelled) if labels else value


def labels_of(images: Iterable[Image]) -> dict[str, str]:
    return {image.name: image.id for image in images}


def with_parts(value: T) -> T:
    """A copy in which each message that has images holds them in its content, as parts."""
    if isinstance(value, list):
        return cast(T, [with_parts(each) for each in value])
    match value:
        case {"role": str(), "content": str(), "images": [{"image": Image()}, *_]}:
            return cast(T, as_parts(cast(Message, value), lambda image: {"image": image}))
        case dict():
            return cast(T, {key: with_parts(each) for key, each in value.items()})
    return value


def as_parts(message: Message, fields_of: Callable[[Image], Columns]) -> Columns:
    """The message as transformers' processors take it. `fields_of` fills in an image's part."""
    content: list[Columns] = []
    for part in parts_of(message) or [""]:
        if isinstance(part, Image):
            content.append({"type": "image", **fields_of(part)})
        else:
            content.append({"type": "text", "text": part})
    rest = {key: value for key, value in cast(Columns, message).items() if key != "images"}
    return rest | {"content": content}


def with_paths(columns: Columns, change: Callable[[str], Value]) -> Columns:
    """Those columns in which a trainer would look for images by their paths, with each changed."""

    def changed(value: Value, is_image: bool) -> Value:
        if isinstance(value, list):
            return [changed(each, is_image) for each in value]
        if isinstance(value, dict):
            is_image = is_image or is_image_part(value)
            return {key: changed(each, is_image) for key, each in value.items()}
        is_path = is_image and isinstance(value, str) and has_image_suffix(value)
        return change(str(value)) if is_path else value

    every = {name: changed(value, name in ("image", "images")) for name, value in columns.items()}
    return {name: value for name, value in every.items() if value != columns[name]}


def with_leaves(value: T, change: Callable[[object], object]) -> T:
    """A copy in which all that is not a list or an object is changed."""
    if isinstance(value, dict):
        return cast(T, {key: with_leaves(each, change) for key, each in value.items()})
    if isinstance(value, list | tuple):
        return cast(T, [with_leaves(each, change) for each in value])
    return cast(T, change(value))
