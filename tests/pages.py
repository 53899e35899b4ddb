"""The code of a page of the manual, for tests that try it on other data."""

import types

from test_docs import ROOT, snippets


def definitions(name):
    """A page as a module, without its last block, which runs it on stand-in data."""
    page, module = ROOT / "docs" / name, types.ModuleType(name)
    for snippet in list(snippets(page))[:-1]:
        exec(compile(snippet, str(page), "exec"), vars(module))
    return module
