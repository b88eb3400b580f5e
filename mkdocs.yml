site_name: jaxrl_recover
site_dir: build/site
nav:
  - index.md
  - solve.md
  - policies.md
  - simulators.md
  - planning.md
  - recover.md
  - viol.md
  - problems.md
  - trust.md
  - scale.md
  - saving.md
  - methods.md
  - architecture.md
  - benchmarks.md
  - results/tables.md
  - claims.md
  - results/claims.md
  - reference.md
theme: readthedocs
hooks: [scripts/site_figures.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            members_order: __all__
            # Types stand in the signatures, and a docstring names only what needs explaining.
            docstring_options: { warn_missing_types: false }
