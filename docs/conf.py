"""The manual and the reference as a site: sphinx-build -W docs build/site"""

import inspect

import meshsim

project = "meshsim"
release = meshsim.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
templates_path = ["templates"]

myst_heading_anchors = 3  # the pages link to headings as GitHub names them
highlight_language = "text"
default_role = "code"
smartquotes = False  # quoted text is often a Python string

# A class that two modules offer is described in one of them.
autosummary_context = {
    "described_in": {
        "meshsim.topology": {"Device": "meshsim", "Topology": "meshsim"},
        "meshsim.training": {"Transformer": "meshsim.models"},
        "meshsim.inference": {"Parallelism": "meshsim.training", "Software": "meshsim.training"},
    }
}
autosummary_ignore_module_all = False
autodoc_typehints = "none"  # aliases spell out at great length, and Args says what is taken
autodoc_preserve_defaults = True
napoleon_use_ivar = True


def without_result_type(app, what, name, value, options, lines):
    """Napoleon takes all before a colon for the type of a result, so give it an empty one."""
    if "Returns:" in lines:
        first = lines.index("Returns:") + 1
        lines[first] = f"    : {lines[first].strip()}"


def property_as_written(app, what, name, value, options, lines):
    """It does the same to a property."""
    if what == "property":
        lines[:] = [*inspect.getdoc(value).splitlines(), ""]


def without_private_constructors(app, what, name, value, options, signature, returns):
    """Users are only given a class that has no Args."""
    if what == "class" and "Args:" not in value.__doc__:
        return "", None
    return None


def without_fields(app, what, name, value, skip, options):
    """The class's own docstring describes the fields of a named tuple."""
    return True if (value.__doc__ or "").startswith("Alias for field") else None


def setup(app):
    app.connect("autodoc-process-docstring", without_result_type, priority=100)  # before napoleon
    app.connect("autodoc-process-docstring", property_as_written, priority=900)  # after it
    app.connect("autodoc-process-signature", without_private_constructors)
    app.connect("autodoc-skip-member", without_fields)
