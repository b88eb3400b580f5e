site_name: jaxrl_recover
site_dir: build/site
nav:
  - index.md
  - gallery.md
  - recover.md
  - planning.md
  - solve.md
  - policies.md
  - environments.md
  - viol.md
  - trust.md
  - scale.md
  - saving.md
  - methods.md
  - benchmarks.md
  - claims.md
  - architecture.md
  - reference.md
  - Full results:
      - results/recovery.md
      - results/planning.md
      - results/solving.md
      - results/claims.md
      - results/claims_method.md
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
