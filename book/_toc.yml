format: jb-book
root: index
parts:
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
      - file: manual/tutorial
      - file: manual/install
      - file: manual/commands
        sections:
          - file: manual/specs
          - file: manual/detect
          - file: manual/roofline
          - file: manual/llm
          - file: manual/profile
          - file: manual/inspect
          - file: manual/dry-run
          - file: manual/emulate
          - file: manual/hip
          - file: manual/torch-compile
          - file: manual/pytest
          - file: manual/failures
          - file: manual/verdicts
          - file: manual/rules
          - file: manual/predict
          - file: manual/verify-bench
          - file: manual/tune-trial
          - file: manual/run
          - file: manual/results
          - file: manual/book
      - file: manual/python-api
      - file: manual/kernels
      - file: manual/method
      - file: manual/architecture
      - file: manual/contributing
