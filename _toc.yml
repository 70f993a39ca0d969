format: jb-book
root: index
parts:
  - caption: Local Lipschitz constants
    chapters:
      - file: lipschitz/jacobian
      - file: lipschitz/gap
      - file: lipschitz/monotonicity
  - caption: Randomized smoothing
    chapters:
      - file: smoothing/esg
      - file: smoothing/dsrs
      - file: smoothing/sampling
  - caption: Benchmarks
    chapters:
      - file: benchmarks/lipschitz
      - file: benchmarks/smoothing
  - caption: Reference
    chapters:
      - file: reference/commands
      - file: reference/profiles
      - file: reference/api
      - file: reference/lipschitz
      - file: reference/formats
      - file: reference/limits
      - file: reference/notation
      - file: reference/errata
      - file: reference/bibliography
