format: jb-book
root: index
parts:
  - caption: Findings
    chapters:
      - file: guide/ledger
      - file: guide/errata
      - file: guide/notation
  - caption: Smoothing
    chapters:
      - file: smoothing/primer
      - file: smoothing/playground
      - file: smoothing/theorem_1
      - file: smoothing/theorem_2
      - file: smoothing/hybrid
      - file: smoothing/lemma_1
      - file: smoothing/figure_1
      - file: smoothing/lemma_2
      - file: smoothing/figure_2
      - file: smoothing/kurtosis
      - file: smoothing/lemma_3
      - file: smoothing/figure_3
      - file: smoothing/equation_2
      - file: smoothing/similarity
      - file: smoothing/gallery
      - file: smoothing/method
      - file: smoothing/table_1
      - file: smoothing/table_2
      - file: smoothing/table_3
      - file: smoothing/table_4
  - caption: Abstention
    chapters:
      - file: abstention/primer
      - file: abstention/threat_model
      - file: abstention/figure_1
      - file: abstention/theorem_4_1
      - file: abstention/figure_3
      - file: abstention/algorithm_1
      - file: abstention/figure_2
      - file: abstention/theorem_5_1
      - file: abstention/theorem_5_2
      - file: abstention/outlier_removal
      - file: abstention/assumption_1
      - file: abstention/theorem_5_3
      - file: abstention/figure_4
      - file: abstention/theorem_6_1
      - file: abstention/theorem_6_2
      - file: abstention/corollary_6_3
      - file: abstention/remark_1
      - file: abstention/remark_2
      - file: abstention/equation_1
      - file: abstention/table_1
      - file: abstention/figure_5
      - file: abstention/playground
  - caption: Beyond the papers
    chapters:
      - file: beyond/early_stopping
      - file: beyond/two_class_bound
      - file: beyond/box_constraint
      - file: beyond/uniform_l2
      - file: beyond/pgd_attack
      - file: beyond/subspace_dimension
      - file: beyond/learned_threshold
      - file: guide/two_guarantees
  - caption: Manual
    chapters:
      - file: manual/install
      - file: manual/rerun
      - file: manual/python
      - file: manual/own_model
      - file: manual/own_data
      - file: manual/results
      - file: manual/hardware
      - file: manual/abstention
      - file: manual/runs
      - file: manual/performance
      - file: manual/reference
      - file: manual/architecture
      - file: manual/contributing
      - file: references
