// What the program is working on; pyweb/nn/step.py describes the fields. (`step` is taken by a built-in function.)
struct Row { token: u32, position: u32, start: u32, visible: u32 }
struct Step { count: u32, taken: u32, padding: vec2u, rows: array<Row, 512>, pages: array<u32> }
{{ (writes if advances_step is defined else reads)("step", "Step") }}
