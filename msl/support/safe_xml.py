"""Parses a small XML file from elsewhere, without expanding entities or using the network."""

from lxml import etree

from msl.diagnostics import file_error, printable

Element = etree._Element


def parse_xml(text: str, file: str, code: str) -> Element:
    """The root of `text`, without comments or namespaces. A syntax error has the code `code`."""
    # The text is decoded already, so an encoding that it declares no longer applies.
    parser = etree.XMLParser(
        encoding="utf-8", resolve_entities=False, no_network=True, remove_comments=True
    )
    try:
        root = etree.fromstring(text.encode(), parser)
    except etree.XMLSyntaxError as error:
        message = f"this is not well-formed XML: {printable(error.msg)[:200]}"
        raise file_error(code, message, file, error.lineno or 0) from None
    for element in root.iter(etree.Element):
        element.tag = etree.QName(element).localname
    return root


def line_of(element: Element) -> int:
    """The line on which `element` starts, or 0 if that is not known."""
    line: object = element.sourceline
    return line if isinstance(line, int) else 0
