source: hub
name: HuggingFaceFW/fineweb-edu
subset: sample-10BT
