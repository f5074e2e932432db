{#
matvec's arithmetic in f32. Like matvec_int8.wgsl, it is four macros, in which `formats` are a segment's weight formats:
  declare     the workgroup memory
  stage       puts a quad of the input there; every thread runs it
  read_group  reads a group of the input back, and defines `input_sums`, the sums of its two halves
  dot_halves  defines `halves`, the products of those halves with the weights `g`, before their scales and offsets
#}

# macro declare(tile)
// A group's eight quads take nine places, so that neighbouring threads read from different banks.
var<workgroup> staged: array<vec4f, max(ROW_THREADS * 9u, {{ "0u" if tile.teams.subgroups else "THREADS + TEAMS" }})>;
# endmacro

# macro stage(formats, quad, values)
staged[({{ quad }}) * 9u / 8u] = {{ values }};
# endmacro

# macro read_group(formats, group)
{% for i in range(8) %}let x{{ i }} = staged[{{ group }} * 9u + {{ i }}u]; {% endfor +%}
let input_sums = vec4f(1.0) * mat2x4f(x0 + x1 + x2 + x3, x4 + x5 + x6 + x7);
# endmacro

# macro dot_halves(formats, format, g)
var halves = vec2f();
# for i in range(8)
halves[{{ i // 4 }}] = add_dot(halves[{{ i // 4 }}], {{ format.quad(g, i) }}, x{{ i }});
# endfor
# endmacro
