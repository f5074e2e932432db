// Prepares queries and keys for rounding. Some channels of keys are nearly constant, and some are far larger than the
// rest, and either kind would take up all 8 bits. So the keys' mean is subtracted, which shifts all of a query's scores
// alike. Each channel is also scaled to the same size in queries and keys, which changes no score.
// The mean and the scales affect only how much the rounding loses, so they are estimated from a sample.
const SAMPLES = 32u;
const TINY = 1e-12;  // keeps a scale above zero

struct Smoothing { mean: Octet, for_keys: Octet, for_queries: Octet }

fn times(a: Octet, b: Octet) -> Octet { return Octet(a[0] * b[0], a[1] * b[1]); }
fn smooth_key(key: Octet, smoothing: Smoothing) -> Octet { return times(key - smoothing.mean, smoothing.for_keys); }
fn smooth_query(query: Octet, smoothing: Smoothing) -> Octet { return times(query, smoothing.for_queries); }

fn query_octet(kv_head: u32, query: u32, octet: u32) -> Octet {
    return queries[(query / GROUP * QUERY_HEADS + (FIRST_KV_HEAD + kv_head) * GROUP + query % GROUP) * OCTETS + octet];
}

// The mean squares of the lane's channels, none of which is let fall far below the head's usual one. Otherwise a channel
// that happens to be quiet in the sample would be scaled up without bound.
fn with_floor(squares: Octet, thread: u32) -> Octet {
    let least = dot(team_sum(sqrt(squares[0]) + sqrt(squares[1]), thread), vec4f(1.0)) / f32(WIDTH) / 8.0;
    return squares + Octet(vec4f(1.0), vec4f(1.0)) * (least * least + TINY);
}

// For the lane's octet of the keys in the range `slots`, and of the queries in the range `run`.
fn smoothing_for(kv_head: u32, thread: u32, slots: vec2u, run: vec2u) -> Smoothing {
    let octet = thread % LANES;
    const SHARE = 1.0 / f32(SAMPLES);
    var mean = Octet();
    var key_squares = Octet();
    var query_squares = Octet();
    for (var i = 0u; i < SAMPLES; i++) {
        let slot = slots.x + (slots.y - slots.x) * (2u * i + 1u) / (2u * SAMPLES);
        let key = unpack_octet(cache[key_index(kv_head, slot) + octet]);
        // Steps of 11 reach all parts of a tile, and each head of a group.
        let query = query_octet(kv_head, run.x + i * 11u % (run.y - run.x), octet);
        mean += key * SHARE;
        key_squares += times(key, key) * SHARE;
        query_squares += times(query, query) * SHARE;
    }
    // A little of the mean stays in, so that rounding errors cannot make a variance negative.
    let variance = with_floor(key_squares - times(mean, mean) * 0.9999, thread);
    query_squares = with_floor(query_squares, thread);
    # for half in (0, 1)
    let scale{{ half }} = sqrt(sqrt(variance[{{ half }}] / query_squares[{{ half }}]));
    # endfor
    return Smoothing(mean, Octet(1.0 / scale0, 1.0 / scale1), Octet(scale0, scale1));
}
