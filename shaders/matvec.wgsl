// One row of input times a matrix, as in decoding. ROW_THREADS neighbouring threads share a few rows of weights.
// In each pass the workgroup copies part of the input to workgroup memory, and each thread multiplies one group of it
// by its rows. The next pass's operands are fetched before this one's arithmetic.
// A pass has a whole number of quads for each thread to copy.
// The passes stay a loop, since unrolling them makes a large layer's kernel much slower.
# import "lib/teams.wgsl" as team
# import "lib/matvec_" ~ ("int8" if tile.integers else "f32") ~ ".wgsl" as arithmetic
{{ team.declare(tile.teams, gpu) }}
# include "lib/product.wgsl"
# set sides = biases | length
# set own_rows = tile.own_outputs // sides
# set turns = range(0, tile.groups * 8, tile.teams.threads)

const ROW_THREADS = {{ tile.groups }}u;
const OWN_OUTPUTS = {{ tile.own_outputs }}u;
{{ arithmetic.declare(tile) }}

# if tile.teams.subgroups
// Each team's sums, and after them its share of the input's sum of squares.
var<workgroup> team_totals: array<array<f32, OWN_OUTPUTS + 1u>, TEAMS>;
{{ team.sum("team_sum", "f32", tile.teams) }}
# endif

# macro fetch(segment, declaration, first_group)
    # for w, source in segment.sources
    # for r in range(own_rows)
    {{ declaration }} next_{{ w }}_{{ r }} = {{ w }}_load(expert_row + min(first_row + {{ r }}u, {{ segment.outputs - 1 }}u), min({{ first_group }} + own_group, GROUPS - 1u));
    # endfor
    # endfor
    # for turn in turns
    {{ declaration }} input{{ turn }} = x_quad(row, ({{ first_group }}) * 8u + thread + {{ turn }}u);
    {{ declaration }} factor{{ turn }} = weighted(vec4f(1.0), ({{ first_group }}) * 8u + thread + {{ turn }}u);
    # endfor
# endmacro

# for segment in segments
# set formats = segment.sources | map(attribute="1.format") | unique | map("weight_format") | list
fn segment{{ loop.index0 }}(block: u32, token: u32, split: u32, thread: u32, expert_row: u32) {
    let own_group = thread % ROW_THREADS;
    let row = input_row(token);
    let first_row = (block * (THREADS / ROW_THREADS) + thread / ROW_THREADS) * {{ own_rows }}u;
    {% for output in range(tile.own_outputs) %}var sum{{ output }} = 0.0; {% endfor +%}
    var squares = 0.0;
    {{ fetch(segment, "var", "0u") }}

    for (var first_group = 0u; first_group < GROUPS; first_group += ROW_THREADS) {
        if first_group > 0u { workgroupBarrier(); }
        # for turn in turns
        {{ arithmetic.stage(formats, "thread + %du" % turn, "input%d * factor%d" % (turn, turn)) }}
        squares = add_dot(squares, input{{ turn }}, input{{ turn }});
        # endfor
        # for w, source in segment.sources
        {% for r in range(own_rows) %}let {{ w }}_{{ r }} = next_{{ w }}_{{ r }}; {% endfor +%}
        # endfor
        # if cols > GROUP * tile.groups
        if first_group + ROW_THREADS < GROUPS { {{ fetch(segment, "", "first_group + ROW_THREADS") }} }
        # endif
        workgroupBarrier();

        if first_group + own_group < GROUPS {
            {{ arithmetic.read_group(formats, "own_group") }}
            # for w, source in segment.sources
            # set side, format = loop.index0, source.format | weight_format
            # for r in range(own_rows)
            {
                let g = {{ w }}_{{ r }};
                let terms = {{ w }}_terms(g);
                {{ arithmetic.dot_halves(formats, format, "g") }}
                sum{{ side * own_rows + r }} += dot(halves, terms.scales){{ " + dot(terms.offsets, input_sums)" if format.has_offset is defined }};
            }
            # endfor
            # endfor
        }
    }

    // The first threads of those that share some rows each finish one of them. `totals` is a gate's and an up's sum.
    var totals = vec2f();
    # if tile.teams.subgroups
    let sums = array({% for output in range(tile.own_outputs) %}team_sum(sum{{ output }}, thread), {% endfor %}{{ "0.0" if eps is none else "team_sum(squares, thread)" }});
    if thread % LANES == 0u { team_totals[thread / LANES] = sums; }
    workgroupBarrier();
    if own_group >= {{ own_rows }}u { return; }
    for (var team = 0u; team < ROW_THREADS / LANES; team++) {
        let at = (thread - own_group) / LANES + team;
        totals += vec2f(team_totals[at][own_group], team_totals[at][own_group + {{ (sides - 1) * own_rows }}u]);
    }
    totals *= norm_factor(0.0{% for team in range(tile.teams.count) if eps is not none %} + team_totals[{{ team }}][OWN_OUTPUTS]{% endfor %});
    # else
    // Browsers without subgroups clear workgroup memory slowly, so the sums reuse `staged`.
    workgroupBarrier();
    staged[thread] = vec4f(sum0, sum1, squares, 0.0);
    workgroupBarrier();
    if own_group < {{ own_rows }}u {
        let sums = vec4f(){% for other in range(tile.groups) %} + staged[thread - own_group + {{ other }}u]{% endfor %};
        totals = vec2f(sums[own_group], sums.y);
        {{ "if own_group == 0u { staged[THREADS + thread / LANES] = sums; }" if eps is not none }}
    }
    # if eps is not none
    workgroupBarrier();
    totals *= norm_factor(0.0{% for team in range(tile.teams.count) %} + staged[THREADS + {{ team }}u].z{% endfor %});
    # endif
    # endif
    if own_group < {{ own_rows }}u && first_row + own_group < {{ segment.outputs }}u {
        finish(output_row(token), {{ segment.column }}u + first_row + own_group, totals.x, totals.y);
    }
}
# endfor
