site_name: jaxdiscrim
theme:
  name: readthedocs
nav:
  - index.md
  - workflow.md
  - worked-study.md
  - clustering.md
  - robust.md
  - classification.md
  - tables.md
  - qda.md
  - validation.md
  - simulation.md
  - influential-rows.md
  - influence.md
  - own-procedure.md
  - planning.md
  - sample-size.md
  - learning-curves.md
  - papers.md
  - coming-from.md
  - transformations.md
  - devices.md
  - performance.md
  - reference.md
  - contributing.md
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              warnings: false
            heading_level: 2
            members_order: source
            show_root_heading: true
            show_source: false
