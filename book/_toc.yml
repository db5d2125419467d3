format: jb-book
root: index
parts:
  - caption: Start here
    chapters:
      - file: manual/tutorial
      - file: manual/install
  - caption: Experiments
    chapters:
      - file: notebooks/ceilings
      - file: notebooks/wrong_on_amd
      - file: notebooks/dtype_casts
      - file: notebooks/wave_sizing
      - file: notebooks/lds_banks
      - file: notebooks/wmma_v2
      - file: notebooks/lane_masks
      - file: notebooks/hip_waves
      - file: notebooks/hip_wmma
      - file: notebooks/portable_math
      - file: notebooks/predicting_time
      - file: notebooks/tuning_steps
      - file: notebooks/compiled_model
      - file: notebooks/kernels
      - file: notebooks/llm_ceilings
  - caption: Guides
    chapters:
      - file: knowledge/cdna3
      - file: knowledge/rdna4
      - file: knowledge/workloads
      - file: knowledge/playbook
      - file: knowledge/porting
      - file: knowledge/misconceptions
  - caption: GPUs
    chapters:
      - file: gpus/index # The build lists a page for each GPU under it.
      - file: manual/support
  - caption: Manual
    chapters:
      - file: manual/index
        sections:
          - file: manual/emulate
          - file: manual/inspect
          - file: manual/hip
          - file: manual/torch-compile
          - file: manual/pytest
          - file: manual/verify-bench
          - file: manual/tune-trial
          - file: manual/specs
          - file: manual/roofline
          - file: manual/profile
          - file: manual/run
          - file: manual/results
      - file: manual/verdicts
      - file: manual/rules
      - file: manual/failures
      - file: manual/predict
      - file: manual/kernels
      - file: manual/contributing
