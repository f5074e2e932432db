// The tokens that a program runs; pyweb/nn/step.py describes the fields. `step` hides the built-in function of that name.
{{ Row_struct }}
{{ Pages_struct }}
{{ Step_struct }}
{{ (writes if advances_step is defined else reads)("step", "Step") }}
