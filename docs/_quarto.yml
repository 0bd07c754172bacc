# The site. scripts/build_site.py copies this to the top of a folder that is laid out like the repository.
project:
  type: website
  resources: [LICENSE]

from: markdown+gfm_auto_identifiers-implicit_figures-smart

format:
  html:
    theme: {light: cosmo, dark: [cosmo, docs/dark.scss]}
    css: docs/site.css
    toc: true
    code-overflow: wrap
    grid: {sidebar-width: 230px, body-width: 980px, margin-width: 190px}

website:
  title: diffusion_kit
  page-navigation: true
  search: true
  sidebar:
    style: floating
    contents:
      - {text: Overview, href: index.md}
      - docs/first-lora.md
      - section: Guides
        contents:
          - docs/good-results.md
          - docs/notebooks.md
          - docs/data.md
          - docs/models.md
          - docs/runs.md
          - docs/performance.md
          - docs/own-loop.md
          - docs/coming-from.md
      - section: Reference
        contents:
          - docs/settings.md
          - nbs/reference.ipynb
          - nbs/commands.ipynb
          - {text: Cells to copy, href: nbs/train/own_loop.ipynb}
          - docs/verification.md
          - CHANGELOG.md
      - section: Lessons
        href: nbs/lib/index.md
        contents: []  # those that nbs/lib/README.md lists
      - section: Contributing
        contents:
          - docs/developing.md
          - docs/adding-a-family.md
