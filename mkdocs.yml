# `mkdocs build --strict` writes the manual to build/site, and `mkdocs serve` shows it with its search.
# Neither imports the package, and the site loads nothing from another host.
site_name: torch-tensor0
site_description: Differentiable stochastic processes and symmetric tensors for PyTorch, on CPU and CUDA
site_dir: build/site
use_directory_urls: false
watch: [torch_tensor0, tutorials, CHANGELOG.md]

theme:
  name: material
  font: false
  palette:
    primary: blue grey
    accent: indigo
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - navigation.top
    - toc.follow
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

hooks:
  - manual/repository.py
  - manual/figures.py

markdown_extensions:
  - admonition
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that repository hosts give to headings.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            extensions: [manual/docstrings.py]
            filters: ["!^_"]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # One entry may describe two arguments, such as atol and rtol.
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            show_symbol_type_heading: true
            heading_level: 2

nav:
  - Start:
      - Home: index.md
      - first-price.md
      - first-network.md
      - Installing: building.md
      - Changelog: repository/CHANGELOG.md
  - Stochastic processes:
      - Basics:
          - processes.md
          - choosing.md
          - models.md
      - Prices and Greeks:
          - monte-carlo.md
          - finance.md
          - gradients.md
      - More models:
          - jumps.md
          - memory.md
          - own-models.md
      - From other libraries:
          - sdeint.md
          - stochastic-rs.md
  - Symmetric tensors:
      - Basics:
          - tensors.md
          - factorisations.md
          - truncation.md
          - solvers.md
          - tensor-transforms.md
      - Further:
          - symmetries.md
          - planar.md
          - stride.md
  - Tutorials:
      - tutorials/index.md
      - Both halves:
          - tutorials/quickstart.md
          - tutorials/from_jax.md
      - Prices and risk:
          - tutorials/exotics.md
          - tutorials/bucketed_vega.md
          - tutorials/bermudan.md
          - tutorials/swap_exposure.md
          - tutorials/many_devices.md
      - Fitting and learning:
          - tutorials/calibrate_heston.md
          - tutorials/fit_rough_bergomi.md
          - tutorials/deep_hedging.md
          - tutorials/neural_sde.md
          - tutorials/latent_sde.md
      - Symmetric tensors:
          - tutorials/dmrg.md
          - tutorials/hubbard.md
          - tutorials/golden_chain.md
          - tutorials/quench.md
          - tutorials/variational_mps.md
          - tutorials/ipeps.md
  - Running it:
      - devices.md
      - jax.md
      - performance.md
      - limits.md
      - compatibility.md
  - Reference:
      - reference/index.md
      - reference/torch_tensor0.md
      - reference/processes.md
      - reference/finance.md
      - reference/tensor.md
      - reference/stride.md
      - reference/jax.md
      - operators.md
  - Internals:
      - architecture.md
      - programs.md
      - extending.md
