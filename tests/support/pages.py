"""Reads a report as a tree of elements."""

import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

ODD = """<script>alert("$x^2$")<!-- 'é卡' &amp; {{ 7 }}"""


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    def all(self, tag=None):
        found = []
        for child in self.children:
            if isinstance(child, Element):
                found += [child] * (tag in (None, child.tag)) + child.all(tag)
        return found

    def __getitem__(self, name):
        (found,) = (each for each in self.all() if each.attributes.get("id") == name)
        return found

    @property
    def text(self):
        parts = (child if isinstance(child, str) else child.text for child in self.children)
        return " ".join(" ".join(parts).split())

    def texts(self, tag):
        return [each.text for each in self.all(tag)]

    def column(self, header):
        place = self.texts("th").index(header)
        return [row.texts("td")[place] for row in self.all("tr")[1:]]


class Parser(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.open = [Element("document", {})]
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        element = Element(tag, dict(attrs))
        self.open[-1].children.append(element)
        if tag not in ("meta", "link"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def bars(svg, colour):
    """The left and right ends of the bars of one colour."""
    paths = (p for p in svg.all("path") if f"stroke: {colour}" in p.attributes.get("style", ""))
    ends = re.findall(r"M (\S+) \S+ L (\S+)", " ".join(path.attributes["d"] for path in paths))
    return [(float(left), float(right)) for left, right in ends]


def assert_stands_alone(page, source):
    elements = page.all()
    assert len(source.encode()) < 300_000
    assert not {"script", "img", "image", "iframe", "object"} & {each.tag for each in elements}
    assert not re.search(r"://|@import|\bsrc=", source)
    ids = [each.attributes["id"] for each in elements if "id" in each.attributes]
    assert len(ids) == len(set(ids))
    targets = set(re.findall(r'(?:href="|url\()([^")]*)', source))
    assert {"data:,"} < targets <= {"data:,", *(f"#{name}" for name in ids)}
