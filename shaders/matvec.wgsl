// One row of input times a matrix: decoding, which is bound by memory and by latency.
// The workgroup copies part of the input to workgroup memory. A team then takes a few rows of weights, and each of
// its lanes a few groups of those rows. The next pass's operands are fetched before this one's arithmetic.
// The passes must stay a loop: unrolled, a large layer's kernels ran at 0.6 of the speed on an H200.
# import "lib/teams.wgsl" as team
{{ team.declare(tile.teams, gpu) }}
# include "lib/product.wgsl"
# set depth = tile.groups // tile.teams.lanes
# set sides = biases | length
# set own_rows = tile.own_outputs // sides
# set turns = range(0, tile.groups * 8, tile.teams.threads)

const STAGED_GROUPS = {{ tile.groups }}u;
alias Sums = vec{{ tile.own_outputs }}f;

// A group's eight quads take nine places, so that neighbouring lanes read from different banks.
var<workgroup> staged: array<vec4f, max(STAGED_GROUPS * 9u, {{ "0u" if tile.teams.subgroups else "THREADS + TEAMS" }})>;
# if tile.teams.subgroups
{{ team.sum("team_sums", "Sums", tile.teams) }}
# endif

# macro fetch(segment, declaration, first_group)
    # for d in range(depth)
    # for w, source in segment.sources
    # for r in range(own_rows)
    {{ declaration }} next_{{ w }}_{{ r }}_{{ d }} = {{ w }}_load(expert_row + min(first_row + {{ r }}u, {{ segment.outputs - 1 }}u), min({{ first_group }} + {{ d }}u * LANES + lane, GROUPS - 1u));
    # endfor
    # endfor
    # endfor
    # for turn in turns
    {{ declaration }} input{{ turn }} = x_quad(row, ({{ first_group }}) * 8u + thread + {{ turn }}u);
    {{ declaration }} factor{{ turn }} = weighted(vec4f(1.0), ({{ first_group }}) * 8u + thread + {{ turn }}u);
    # endfor
# endmacro

# if eps is not none and tile.teams.subgroups
var<workgroup> squares: array<f32, THREADS>;
{{ team.sum("team_sum", "f32", tile.teams) }}
# endif

# for segment in segments
fn segment{{ loop.index0 }}(block: u32, token: u32, split: u32, thread: u32, expert_row: u32) {
    let lane = thread % LANES;
    let row = input_row(token);
    let first_row = (block * TEAMS + thread / LANES) * {{ own_rows }}u;
    var sums = Sums();
    var own_squares = 0.0;
    {{ fetch(segment, "var", "0u") }}

    for (var first_group = 0u; first_group < GROUPS; first_group += STAGED_GROUPS) {
        if first_group > 0u { workgroupBarrier(); }
        # for turn in turns
        if thread + {{ turn }}u < STAGED_GROUPS * 8u {
            staged[(thread + {{ turn }}u) * 9u / 8u] = input{{ turn }} * factor{{ turn }};
            own_squares += dot(input{{ turn }}, input{{ turn }});
        }
        # endfor
        {{ "squares[thread] = own_squares;" if eps is not none and tile.teams.subgroups }}
        # for d in range(depth)
        # for w, source in segment.sources
        {% for r in range(own_rows) %}let {{ w }}_{{ r }}_{{ d }} = next_{{ w }}_{{ r }}_{{ d }}; {% endfor +%}
        # endfor
        # endfor
        if first_group + STAGED_GROUPS < GROUPS { {{ fetch(segment, "", "first_group + STAGED_GROUPS") }} }
        workgroupBarrier();

        # for d in range(depth)
        if first_group + {{ d }}u * LANES < GROUPS {
            # for i in range(8)
            let x{{ i }} = staged[({{ d }}u * LANES + lane) * 9u + {{ i }}u];
            # endfor
            let input_sums = vec4f(1.0) * mat2x4f(x0 + x1 + x2 + x3, x4 + x5 + x6 + x7);
            # for w, source in segment.sources
            # set side, format = loop.index0, weight_format(source.format)
            # for r in range(own_rows)
            {
                # set g = "%s_%d_%d" % (w, r, d)
                var halves = vec2f();
                # for i in range(8)
                halves[{{ i // 4 }}] = add_dot(halves[{{ i // 4 }}], {{ format.quad(g, i) }}, x{{ i }});
                # endfor
                let terms = {{ w }}_terms({{ g }});
                sums[{{ side * own_rows + r }}] += dot(halves, terms.scales){{ " + dot(terms.offsets, input_sums)" if format.has_offset is defined }};
            }
            # endfor
            # endfor
        }
        # endfor
    }

    # if tile.teams.subgroups
    var team_squares = 0.0;
    # for other in range(0, tile.teams.threads, tile.teams.lanes) if eps is not none
    team_squares += squares[{{ other }}u + lane];
    # endfor
    let totals = team_sums(sums, thread) * norm_factor({{ "0.0" if eps is none else "team_sum(team_squares, thread)" }});
    # else
    // Browsers without subgroups clear workgroup memory slowly, so the sums go through the array that is there.
    workgroupBarrier();
    staged[thread] = vec4f(sums, own_squares, 0.0);
    workgroupBarrier();
    var totals = vec4f();
    if lane < {{ own_rows }}u {
        totals = vec4f(){% for other in range(tile.teams.lanes) %} + staged[thread - lane + {{ other }}u]{% endfor %};
    }
    # if eps is not none
    if lane == 0u { staged[THREADS + thread / LANES] = totals; }
    workgroupBarrier();
    totals *= norm_factor(0.0{% for other in range(tile.teams.count) %} + staged[THREADS + {{ other }}u].z{% endfor %});
    # endif
    # endif
    if lane < {{ own_rows }}u && first_row + lane < {{ segment.outputs }}u {
        finish(output_row(token), {{ segment.column }}u + first_row + lane, totals[lane], totals[lane + {{ (sides - 1) * own_rows }}u]);
    }
}
# endfor
