"""The string formats that masks enforce and validation checks, as regular expressions.

Each admits all that the grammar engines' own version does, so no masked answer fails on one.
"""

_DAY = (
    "(?:(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])"
    "|(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)"
    "|02-(?:0[1-9]|1[0-9]|2[0-8]))"
)
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = f"(?:[0-9]{{4}}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|(?:00|{_FOURTH})00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
# Here and in `_LABEL`, a `?` after the group would let xgrammar enter or leave it in the middle.
_TIME = rf"{_MINUTE}:(?:[0-5][0-9]|60)(?:\.[0-9]+){{0,1}}(?:[Zz]|[+-]{_MINUTE})"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"

_HEX = "[0-9A-Fa-f]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9]){0,1}"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_MAILBOX = rf'(?:{_ATOM}(?:\.{_ATOM})*|"(?:[ !#-\[\]-~]|\\[ -~])*")'

_URI_CHARACTER = rf"(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_URI_REFERENCE = rf"(?:{_URI_CHARACTER}|[\[\]])*(?:#{_URI_CHARACTER}*)?"
_POINTER = r"(?:/(?:[^/~]|~[01])*)*"


def _ipv6() -> str:
    """Eight groups, where `::` may stand for zeros, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"(?:{group}:){{7}}{group}", f"(?:{group}:){{6}}{_IPV4}"]
    for before in range(8):
        start = ":".join([group] * before) + "::"
        after = 7 - before
        forms.append(start)
        if after >= 1:
            forms.append(f"{start}(?:{group}:){{0,{after - 1}}}{group}")
        if after >= 2:
            forms.append(f"{start}(?:{group}:){{0,{after - 2}}}{_IPV4}")
    return f"(?:{'|'.join(forms)})"


_IPV6 = _ipv6()

FORMATS = {
    "date": _DATE,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_MAILBOX}@(?:{_HOSTNAME}|\[(?:{_IPV4}|IPv6:{_IPV6})\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "time": _TIME,
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_REFERENCE}",
    "uri-reference": _URI_REFERENCE,
    "uri-template": rf"(?:{_URI_CHARACTER}|[#\[\]]|\{{[^{{}}\s]+\}})*",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
