"""Small steps around a parsed page, and small changes to it."""

from bs4 import Comment, NavigableString, PageElement, Tag


def classes(tag: Tag | None) -> list[str]:
    return tag.get_attribute_list("class") if tag else []


def beside(tag: Tag, *, backwards: bool = False) -> PageElement | None:
    """The nearest element or text on that side, past spaces and comments."""
    for each in tag.previous_siblings if backwards else tag.next_siblings:
        if not isinstance(each, NavigableString) or (each.strip() and type(each) is not Comment):
            return each
    return None


def neighbour(tag: Tag, *, backwards: bool = False) -> Tag | None:
    """The nearest element on that side, unless text stands between them."""
    found = beside(tag, backwards=backwards)
    return found if isinstance(found, Tag) else None


def is_alone(tag: Tag) -> bool:
    return not beside(tag) and not beside(tag, backwards=True)


def texts_beside(tag: Tag) -> int:
    """On how many of its two sides there is text."""
    sides = beside(tag), beside(tag, backwards=True)
    return sum(isinstance(side, NavigableString) for side in sides)


def rewrite(tag: Tag, name: str, text: str) -> None:
    """Makes it a plain element that holds the text. To replace it would take a search."""
    tag.name = name
    tag.attrs = {}
    tag.string = text


def wrap_contents(tag: Tag, name: str) -> None:
    wrapper = Tag(name=name)
    wrapper.extend(tag)
    tag.append(wrapper)
