"""Keeps pytest's JUnit file from showing green for a run that did not pass."""

import contextlib
import re
from xml.etree import ElementTree

WHOLE_RUN = "rooflab"
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def fail_junit(path: str, text: str) -> None:
    """Add a failed test with this text, unless the file has one. A pytest that was stopped has written no file."""
    with contextlib.suppress(FileNotFoundError, ElementTree.ParseError):
        tree, text = ElementTree.parse(path), _NOT_IN_XML.sub("\ufffd", text)
        suite = next(tree.iter("testsuite"), None)
        if suite is None or any(each.tag in ("failure", "error") for each in suite.iter()):
            return
        case = ElementTree.SubElement(suite, "testcase", classname="", name=WHOLE_RUN, time="0")
        ElementTree.SubElement(case, "failure", message=text.partition("\n")[0]).text = text
        suite.attrib.update(tests=str(int(suite.get("tests", 0)) + 1), failures="1")
        tree.write(path, "utf-8", xml_declaration=True)
