// Flash-decoding. A workgroup takes one row, one chunk of its positions, and query heads that share a KV head. Each team
// reads its own positions, four at a time, and keeps an online softmax in registers. The prologue is folded in, for
// decoding, drafts and short prompts. With DASH every row reads different blocks, so its prompts run here too, after a
// separate prologue. A short context is bound by latency, so there the kernel `prefetches`: it loads each iteration's
// keys and values during the one before, and the first's during the prologue.
# import "lib/teams.wgsl" as team
# if folded
# set reads_qkv = true
# endif
{{ team.declare(teams, gpu) }}
# include "lib/heads.wgsl"
# include "lib/kv.wgsl"
# if folded
# include "lib/prologue.wgsl"
# else
{{ reads("queries", "array<Octet>") }}
{{ team.sum("team_sum", "vec4f", teams) }}
const OWN_OCTETS = (OCTETS + LANES - 1u) / LANES;
# endif
# if dash
# include "lib/read_set.wgsl"
# endif
# include "lib/online_softmax.wgsl"
# include "lib/position_bias.wgsl"
{{ writes("cache", "array<PackedOctet>") }}
# set own = range((heads.octets + teams.lanes - 1) // teams.lanes)

const TOGETHER = {{ together }}u;
const PADDED_OCTETS = OWN_OCTETS * LANES;

// This array first passes the queries to all teams, and at the end gathers the teams' results.
// It holds quads, since Safari may not compile an array of matrices here.
var<workgroup> exchange: array<vec4f, max(TEAMS, TOGETHER) * PADDED_OCTETS * 2u>;
var<workgroup> softmaxes: array<vec2f, TEAMS>;
# if prefetches
// The row's own key and value, which are not in the cache yet when their slot is fetched.
var<workgroup> newest_octets: array<PackedOctet, 2u * PADDED_OCTETS>;
# endif

fn share(head: u32, octet: u32, value: Octet) {
    exchange[head * 2u * PADDED_OCTETS + octet] = value[0];
    exchange[(head * 2u + 1u) * PADDED_OCTETS + octet] = value[1];
}

fn shared_quad(head: u32, octet: u32, half: u32) -> vec4f { return exchange[(head * 2u + half) * PADDED_OCTETS + octet]; }

# if folded and not heads.appends
// The cache is an earlier layer's, so a workgroup only prepares its queries.
fn prologue(row: u32, first_head: u32, kv_head: u32, slots: vec2u, thread: u32) {
    for (var first_job = 0u; first_job < TOGETHER; first_job += TEAMS) {
        let job = first_job + thread / LANES;
        var octets = prepare_head(head_of(row, QUERY, first_head + min(job, TOGETHER - 1u)), job < TOGETHER, thread);
        for (var i = 0u; i < OWN_OCTETS; i++) {
            if job < TOGETHER { share(job, i * LANES + thread % LANES, octets[i]); }
        }
    }
    workgroupBarrier();
}
# elif folded
// Every workgroup prepares its own queries, and stores those keys and values of the step that are in `slots`. A row
// that follows others of its sequence, as a draft does, prepares theirs again, since it cannot wait for their workgroups.
fn prologue(row: u32, first_head: u32, kv_head: u32, slots: vec2u, thread: u32) {
    let newest = step.rows[row].start + step.rows[row].position;
    var rows = 1u;
    # if not decodes
    while rows <= row && step.rows[row - rows].start == step.rows[row].start { rows++; }
    # endif
    let jobs = TOGETHER + 2u * rows;
    for (var first_job = 0u; first_job < jobs; first_job += TEAMS) {
        let job = first_job + thread / LANES;
        let store = clamp(job, TOGETHER, jobs - 1u) - TOGETHER;
        let kind = select(KEY + store % 2u, QUERY, job < TOGETHER);
        let slot = newest - store / 2u;
        var octets = prepare_head(head_of(row - store / 2u, kind, select(FIRST_KV_HEAD + kv_head, first_head + job, kind == QUERY)), job < jobs, thread);
        for (var i = 0u; i < OWN_OCTETS; i++) {
            let octet = i * LANES + thread % LANES;
            if kind == QUERY {
                share(job, octet, octets[i]);
            } else if slots.x <= slot && slot < slots.y && job < jobs && octet < OCTETS {
                let bits = pack_octet(octets[i]);
                cache[key_index(kv_head, slot) + (kind - KEY) * VALUES + octet] = bits;
                {{ "newest_octets[(kind - KEY) * PADDED_OCTETS + octet] = bits;" if prefetches }}
            }
        }
    }
    {{ "storageBarrier();" if not prefetches }}
    workgroupBarrier();
}
# endif

fn merge_teams(row: u32, head: u32, chunk: u32, thread: u32) {
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        var result = Partial(UNSEEN, 0.0, vec4f());
        for (var team = 0u; team < TEAMS; team++) { result.largest = max(result.largest, softmaxes[team].x); }
        for (var team = 0u; team < TEAMS; team++) {
            let weight = exp(softmaxes[team].x - result.largest);
            result.total += weight * softmaxes[team].y;
            result.values += weight * shared_quad(team, quad / 2u, quad % 2u);
        }
        emit(row, head, chunk, quad, result);
    }
}

{# Loads the team's four keys and values that begin at `rows` in the cache. #}
# macro fetch(declaration, rows)
    # for i in own
    {{ declaration }} at{{ i }} = {{ rows }} + min({{ i }}u * LANES + lane, OCTETS - 1u);
    # for p in range(4)
    {{ declaration }} stored_key{{ p }}_{{ i }} = cache[at{{ i }} + {{ p }}u * OCTETS];
    {{ declaration }} stored_value{{ p }}_{{ i }} = cache[at{{ i }} + {{ p }}u * OCTETS + VALUES];
    # endfor
    # endfor
# endmacro

fn rows_at(kv_head: u32, slot: u32, first: u32, last: u32) -> u32 {
    return key_index(kv_head, clamp(slot, first / 4u * 4u, last / 4u * 4u));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    let thread = {{ team.thread(teams) }};
    let lane = thread % LANES;
    let chunk = workgroup_id.x;
    let kv_head = workgroup_id.y * TOGETHER / GROUP;
    let first_head = FIRST_KV_HEAD * GROUP + workgroup_id.y * TOGETHER;
    # if single
    const row = 0u;
    # else
    let row = workgroup_id.z;
    if row >= step.count { return; }
    # endif
    let start = step.rows[row].start;
    # if dash
    let last = places(step.rows[row].position) - 1u;
    let span = chunk_slots(0u, last + 1u, chunk, TEAMS * 4u);
    # else
    let first = first_visible(step.rows[row]);
    let last = start + step.rows[row].visible - 1u;
    let span = chunk_slots(first, last + 1u, chunk, TEAMS * 4u);
    # endif
    {{ fetch("var", "rows_at(kv_head, span.x + thread / LANES * 4u, first, last)") if prefetches }}
    # if folded and dash
    prologue(row, first_head, kv_head, vec2u(0u, select(0u, ~0u, span.x <= last && last < span.y)), thread);
    # elif folded
    prologue(row, first_head, kv_head, span, thread);
    # endif

    # for h in range(together)
    var largest{{ h }} = UNSEEN;
    var total{{ h }} = 0.0;
    # for i in own
    # if folded
    let query{{ h }}_{{ i }} = Octet({% for half in (0, 1) %}shared_quad({{ h }}u, {{ i }}u * LANES + lane, {{ half }}u), {% endfor %});
    # else
    let query{{ h }}_{{ i }} = f32({{ i }}u * LANES + lane < OCTETS)
        * queries[(row * QUERY_HEADS + first_head + {{ h }}u) * OCTETS + min({{ i }}u * LANES + lane, OCTETS - 1u)];
    # endif
    var values{{ h }}_{{ i }} = Octet();
    # endfor
    # endfor

    for (var stride = span.x; stride < span.y; stride += TEAMS * 4u) {
        # if dash
        let four = four_at(row, stride + thread / LANES * 4u);
        let seen = four.seen;
        {{ fetch("let", "key_index(kv_head, start + four.first)") }}
        # else
        let slots = stride + thread / LANES * 4u + vec4u(0u, 1u, 2u, 3u);
        let seen = (slots >= vec4u(first)) & (slots <= vec4u(last));
        {{ fetch("let", "rows_at(kv_head, slots.x, first, last)") if not prefetches }}
        # endif
        # for i in own
        # for p in range(4)
        # if prefetches
        if slots[{{ p }}] == last {
            stored_key{{ p }}_{{ i }} = newest_octets[min({{ i }}u * LANES + lane, OCTETS - 1u)];
            stored_value{{ p }}_{{ i }} = newest_octets[min({{ i }}u * LANES + lane, OCTETS - 1u) + PADDED_OCTETS];
        }
        # endif
        let key{{ p }}_{{ i }} = unpack_octet(stored_key{{ p }}_{{ i }});
        let value{{ p }}_{{ i }} = unpack_octet(stored_value{{ p }}_{{ i }});
        # endfor
        # endfor
        # if prefetches
        if stride + TEAMS * 4u < span.y { {{ fetch("", "rows_at(kv_head, slots.x + TEAMS * 4u, first, last)") }} }
        # endif

        # for h in range(together)
        {
            var terms = vec4f();
            # for i in own
            # for p in range(4)
            terms[{{ p }}] = add_dot(terms[{{ p }}], query{{ h }}_{{ i }}, key{{ p }}_{{ i }});
            # endfor
            # endfor
            var scores = team_sum(terms, thread){{ " + four.prior" if dash }};
            # if heads.bias_buckets
            scores += position_biases(vec4u(first_head + {{ h }}u), vec4u(start + step.rows[row].position), slots);
            # endif
            scores = select(vec4f(UNSEEN), scores, seen);
            let largest = max(max(largest{{ h }}, scores.x), max(max(scores.y, scores.z), scores.w));
            let weights = select(vec4f(), exp(scores - largest), seen);
            let fade = exp(largest{{ h }} - largest);
            largest{{ h }} = largest;
            total{{ h }} = total{{ h }} * fade + dot(weights, vec4f(1.0));
            # for i in own
            values{{ h }}_{{ i }} = values{{ h }}_{{ i }} * fade{% for p in range(4) %} + value{{ p }}_{{ i }} * weights[{{ p }}]{% endfor %};
            # endfor
        }
        # endfor
    }

    # for h in range(together)
    workgroupBarrier();
    if lane == 0u { softmaxes[thread / LANES] = vec2f(largest{{ h }}, total{{ h }}); }
    # for i in own
    share(thread / LANES, {{ i }}u * LANES + lane, values{{ h }}_{{ i }});
    # endfor
    workgroupBarrier();
    merge_teams(row, first_head + {{ h }}u, chunk, thread);
    # endfor
}
