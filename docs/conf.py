"""The manual and the reference as a site: sphinx-build -W docs build/site"""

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

autosummary_ignore_module_all = False
autodoc_typehints = "none"  # aliases spell out at great length, and Args says what is taken
autodoc_preserve_defaults = True
napoleon_use_ivar = True
