"""The XML of Office files, for what the libraries that write them cannot."""

import io
import posixpath
from zipfile import ZipFile

from pipeline.documents.readers.office.package import NAMESPACES
from tests.inputs.helpers import source

PREFIXES = NAMESPACES | {
    "wp": "http://schemas.openxmlformats.org/drawingml/2006/wordprocessingDrawing",
    "wps": "http://schemas.microsoft.com/office/word/2010/wordprocessingShape",
    "x": "urn:schemas-microsoft-com:office:excel",
    "future": "urn:example:future",
}
XMLNS = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in PREFIXES.items())

THREE_QUARTERS = (
    "<m:oMath><m:f><m:num><m:r><m:t>3</m:t></m:r></m:num>"
    "<m:den><m:r><m:t>4</m:t></m:r></m:den></m:f></m:oMath>"
)
CHART_LINK = '<c:chart r:id="chart"/>'
SMARTART_LINK = '<dgm:relIds r:dm="diagramData"/>'


def opened(folder, name, content, **spec):
    """The rows, and the notices."""
    (folder / name).write_bytes(content)
    found = source(folder, path=folder / name, **spec)
    return list(found.rows()), " ".join(found.notices)


def linking(archive, member, **linked):
    """Adds XML that `member` links to. Each keyword is both the link's kind and its id."""
    with ZipFile(io.BytesIO(archive)) as old:
        contents = {name: old.read(name) for name in old.namelist()}
    folder, name = posixpath.split(member)
    listing = f"{folder}/_rels/{name}.rels"
    namespace = "http://schemas.openxmlformats.org/package/2006/relationships"
    links = contents.get(listing, f'<Relationships xmlns="{namespace}"></Relationships>'.encode())
    for kind, xml in linked.items():
        contents[f"{folder}/{kind}1.xml"] = xml
        link = f'<Relationship Id="{kind}" Type="{NAMESPACES["r"]}/{kind}" Target="{kind}1.xml"/>'
        links = links.replace(b"</Relationships>", f"{link}</Relationships>".encode())
    with ZipFile(file := io.BytesIO(), "w") as new:
        for name, content in (contents | {listing: links}).items():
            new.writestr(name, content)
    return file.getvalue()


def alternatives(requires, choice, fallback):
    return (
        f'<mc:AlternateContent><mc:Choice Requires="{requires}">{choice}</mc:Choice>'
        f"<mc:Fallback>{fallback}</mc:Fallback></mc:AlternateContent>"
    )


def points(values):
    pairs = [(index, value) for index, value in enumerate(values) if value is not None]
    return "".join(f'<c:pt idx="{index}"><c:v>{value}</c:v></c:pt>' for index, value in pairs)


def words(name, *values):
    return f"<c:{name}><c:strRef><c:strCache>{points(values)}</c:strCache></c:strRef></c:{name}>"


def numbers(name, *values, shown="General"):
    cache = f"<c:numCache><c:formatCode>{shown}</c:formatCode>{points(values)}</c:numCache>"
    return f"<c:{name}><c:numRef>{cache}</c:numRef></c:{name}>"


def chart(*series, kind="barChart", title=""):
    plot = "".join(f"<c:ser>{each}</c:ser>" for each in series)
    return (
        f"<c:chartSpace {XMLNS}><c:chart><c:title><a:p><a:r><a:t>{title}</a:t></a:r></a:p>"
        f"</c:title><c:plotArea><c:{kind}>{plot}</c:{kind}></c:plotArea></c:chart></c:chartSpace>"
    )


def smartart():
    """Its boxes are saved in another order than they are shown: Fish, then Cod and Ling."""
    boxes = "".join(
        f'<dgm:pt modelId="{text}"><dgm:t><a:p><a:r><a:t>{text}</a:t></a:r></a:p></dgm:t></dgm:pt>'
        for text in ("Ling", "Cod", "Fish")
    )
    links = "".join(
        f'<dgm:cxn srcId="{above}" destId="{below}" srcOrd="{order}"/>'
        for above, below, order in (("Fish", "Ling", 1), ("Fish", "Cod", 0), ("all", "Fish", 0))
    )
    return (
        f'<dgm:dataModel {XMLNS}><dgm:ptLst><dgm:pt modelId="all" type="doc"/>{boxes}</dgm:ptLst>'
        f"<dgm:cxnLst>{links}</dgm:cxnLst></dgm:dataModel>"
    )
