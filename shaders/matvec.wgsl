// One row of input times a matrix: decoding, which is bound by memory and by latency.
// The workgroup copies part of the input to workgroup memory. A team then takes a few rows of weights, and each of
// its lanes a few groups of those rows.
# import "lib/teams.wgsl" as team
{{ team.declare(tile.teams, gpu) }}
# include "lib/product.wgsl"
# set depth = tile.groups // tile.teams.lanes
# set sides = biases | length
# set own_rows = tile.own_outputs // sides

const STAGED_GROUPS = {{ tile.groups }}u;
alias Sums = vec{{ tile.own_outputs }}f;

// A group's eight quads take nine places, so that neighbouring lanes read from different banks.
var<workgroup> staged: array<vec4f, STAGED_GROUPS * 9u>;
{{ team.sum("team_sums", "Sums", tile.teams) }}
# if eps is not none
var<workgroup> squares: array<f32, THREADS>;
{{ team.sum("team_sum", "f32", tile.teams) }}
# endif

fn stage(token: u32, first_group: u32, thread: u32) {
    # for turn in range(0, tile.groups * 8, tile.teams.threads)
    if thread + {{ turn }}u < STAGED_GROUPS * 8u {
        let quad = thread + {{ turn }}u;
        let input = x_quad(input_row(token), first_group * 8u + quad);
        staged[quad + quad / 8u] = weighted(input, first_group * 8u + quad);
        {{ "squares[thread] += dot(input, input);" if eps is not none }}
    }
    # endfor
}

fn sum_of_squares(thread: u32) -> f32 {
    # if eps is none
    return 0.0;
    # else
    var sum = 0.0;
    # for other in range(0, tile.teams.threads, tile.teams.lanes)
    sum += squares[{{ other }}u + thread % LANES];
    # endfor
    return team_sum(sum, thread);
    # endif
}

# for segment in segments
fn segment{{ loop.index0 }}(block: u32, token: u32, split: u32, thread: u32, expert_row: u32) {
    let lane = thread % LANES;
    let first_row = (block * TEAMS + thread / LANES) * {{ own_rows }}u;
    var sums = Sums();
    {{ "squares[thread] = 0.0;" if eps is not none }}
    for (var first_group = 0u; first_group < GROUPS; first_group += STAGED_GROUPS) {
        // The weights are loaded first, so that their latency passes while the input is copied.
        # for d in range(depth)
        let group{{ d }} = min(first_group + {{ d }}u * LANES + lane, GROUPS - 1u);
        # for w, source in segment.sources
        # for r in range(own_rows)
        let {{ w }}_{{ r }}_{{ d }} = {{ w }}_load(expert_row + min(first_row + {{ r }}u, {{ segment.outputs - 1 }}u), group{{ d }});
        # endfor
        # endfor
        # endfor

        if first_group > 0u { workgroupBarrier(); }
        stage(token, first_group, thread);
        workgroupBarrier();

        # for d in range(depth)
        {
            # for i in range(8)
            let x{{ i }} = staged[({{ d }}u * LANES + lane) * 9u + {{ i }}u];
            # endfor
            let input_sums = vec2f(dot(x0 + x1 + x2 + x3, vec4f(1.0)), dot(x4 + x5 + x6 + x7, vec4f(1.0)));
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

    let totals = team_sums(sums, thread) * norm_factor(sum_of_squares(thread));
    if lane < {{ own_rows }}u && first_row + lane < {{ segment.outputs }}u {
        finish(output_row(token), {{ segment.column }}u + first_row + lane, totals[lane], totals[lane + {{ (sides - 1) * own_rows }}u]);
    }
}
# endfor
