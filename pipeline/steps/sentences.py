"""Where a sentence ends, in any script."""

from __future__ import annotations

import regex

SENTENCE_END = regex.compile(
    r"""
    (?![\u3002\uff01\uff1f]\s)  # the space after these goes with what follows
    (?:
        # Unicode's terminals, and Greek's and Tibetan's. Burmese's comma is no more than a pause.
        (?P<terminal> (?!\u104a) [\p{Sentence_Terminal}\u037e] | [\u0f0d-\u0f11] (?:[ ]\u0f0d)?+ )
        (?<! \p{Thai}\.\p{Thai}{1,2}\. )  # an abbreviation
        # What keyboards give for Greek's question mark, and Armenian's and Ethiopic's full stops.
        | (?<=\p{Greek}{2}); | (?<=\p{Armenian}): | (?<=\p{Ethiopic})(?:::|\u1361\u1361)
    )
    (?:[^\S\n]\u00bb(?!\w))?+  # French sets its quotes apart
    [\p{Pe}\p{Quotation_Mark}*_]* \s
    # Marks that no number or address holds need no space after them.
    | (?: (?![.!?\u2024] | \uff0e\d) (?&terminal) | \u1361\u1361 )+ [\p{Pe}\p{Pf}]*
    """,
    regex.VERBOSE,
)
LONGEST_END = 8  # characters, of a terminal with its closing quotes and brackets

_PLAIN_END = regex.compile(r"""[.!?]["')\]]?\s|[\u3002\uff01\uff1f].*""", regex.DOTALL)
# Those of Indic scripts, Urdu, Armenian, Ethiopic, Burmese, Khmer and Tibetan.
_OWN_FULL_STOPS = tuple("\u0964\u0965\u06d4\u0589\u1362\u104b\u17d4\u0f0d")


def best_end(ends: list[regex.Match[str]]) -> regex.Match[str]:
    """The last plain one, or else the last. Another choice would move the cuts in jobs that have
    started, and every piece after them would be generated again."""
    if any(end[0].startswith(_OWN_FULL_STOPS) for end in ends):
        # In such a script, a dot ends an abbreviation.
        ends = [end for end in ends if not end[0].startswith(".")]
    plain = [end for end in ends if _PLAIN_END.fullmatch(end[0])]
    return (plain or ends)[-1]


def ends_a_sentence(text: str) -> bool:
    if text[-1:].isspace():
        return False
    ends = SENTENCE_END.finditer(f"{text} ", max(len(text) - LONGEST_END, 0))
    return any(end.end() >= len(text) for end in ends)
