"""The dry run: a launch checked and counted without its large inputs. book/manual/inspect.md describes it.

`passes` is the entry point. It runs the launch several times, each time as a `DryPass` over some of its workgroups.
"""
