"""The string formats that a grammar enforces. The validator checks none, as the standard allows."""

_DAY = (
    "(?:(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])"
    "|(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)"
    "|02-(?:0[1-9]|1[0-9]|2[0-8]))"
)
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = f"(?:[0-9]{{4}}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|(?:00|{_FOURTH})00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|[+-]{_MINUTE})"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_URI_CHARACTER = r"(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
_POINTER = r"(?:/(?:[^/~]|~[01])*)*"

BUILT_IN = {"duration", "email", "ipv4", "ipv6", "time", "uri", "uuid"}

# xgrammar's own admit February 31, and no capital in a host name. These match nothing that JSON
# escapes, so it gets them right as patterns.
CORRECTED = {
    "date": f"^{_DATE}$",
    "date-time": f"^{_DATE}[Tt]{_TIME}$",
    "hostname": rf"^{_LABEL}(?:\.{_LABEL})*$",
}

# llguidance lacks these, and is given the pattern.
XGRAMMAR_ONLY = {
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(?:0|[1-9][0-9]*)(?:#|{_POINTER})$",
    "uri-reference": rf"^(?:{_URI_CHARACTER}|[\[\]])*(?:#{_URI_CHARACTER}*)?$",
    "uri-template": rf"^(?:{_URI_CHARACTER}|[#\[\]]|\{{[^{{}}\s]+\}})*$",
}

ENFORCED = {*BUILT_IN, *CORRECTED, *XGRAMMAR_ONLY}
