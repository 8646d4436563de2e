title: paperlib
author: The paperlib contributors
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [_build, "**.ipynb_checkpoints"]
bibtex_bibfiles: [references.bib]

execute:
  # The cache would not notice a change in paperlib or runs/.
  execute_notebooks: force
  allow_errors: false
  timeout: 600

parse:
  myst_enable_extensions: [amsmath, colon_fence, dollarmath]

sphinx:
  extra_extensions: [sphinx_proof, sphinx-mathjax-offline]
  local_extensions:
    run_ahead: _ext
    page_tools: _ext
    ledger: _ext
    reference: _ext
    numbered_results: _ext
  # Jupyter Book itself adds every style sheet and script in _static to each page.
  config:
    nb_execution_raise_on_error: true
    nb_execution_show_tb: true
    nb_merge_streams: true
    nb_render_markdown_format: myst
    html_use_index: false  # Nothing is indexed, and the ledger lists the theorems.
    html_domain_indices: false
    bibtex_reference_style: author_year
    html_context:
      default_mode: auto  # Follow the reader's system. Unset, the theme logs an error.
    html_theme_options:
      home_page_in_toc: true
      navbar_persistent: []  # The sidebar has the search box.
