{# A team is LANES neighbouring threads, its lanes, that sum together. It never spans two subgroups. #}

# macro declare(teams, gpu)
# if teams.subgroups and gpu.compiler != "naga"
enable subgroups;
# endif
const THREADS = {{ teams.threads }}u;
const LANES = {{ teams.lanes }}u;
const TEAMS = {{ teams.count }}u;

// The workgroup's id is kept out of this struct, because Tint takes a whole struct as non-uniform if any member is.
struct Place {
# if teams.subgroups
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) subgroup_size: u32,
    @builtin(subgroup_invocation_id) index: u32,
# else
    @builtin(local_invocation_index) index: u32,
# endif
}
# endmacro

{# The thread's number in its workgroup, given `place: Place`. #}
{% macro thread(teams) %}{{ "place.subgroup * place.subgroup_size + " if teams.subgroups }}place.index{% endmacro %}

{# Defines `name(value, thread)`: the sum over the team, in each of its lanes. The whole workgroup must call it. #}
# macro sum(name, type, teams)
# if teams.lanes == 1
fn {{ name }}(value: {{ type }}, thread: u32) -> {{ type }} { return value; }
# elif teams.subgroups
fn {{ name }}(value: {{ type }}, thread: u32) -> {{ type }} {
    var total = value;
    # for distance in (1, 2, 4, 8, 16, 32, 64) if distance < teams.lanes
    total += subgroupShuffleXor(total, {{ distance }}u);
    # endfor
    return total;
}
# else
var<workgroup> {{ name }}_terms: array<{{ type }}, THREADS>;

fn {{ name }}(value: {{ type }}, thread: u32) -> {{ type }} {
    workgroupBarrier();
    {{ name }}_terms[thread] = value;
    workgroupBarrier();
    let first = thread / LANES * LANES;
    var total = {{ name }}_terms[first];
    # for lane in range(1, teams.lanes)
    total += {{ name }}_terms[first + {{ lane }}u];
    # endfor
    return total;
}
# endif
# endmacro

{# Defines `name(value)`: the team's maximum, in each of its lanes. It needs subgroups. #}
# macro maximum(name, type, teams)
fn {{ name }}(value: {{ type }}) -> {{ type }} {
    var most = value;
    # for distance in (1, 2, 4, 8, 16, 32, 64) if distance < teams.lanes
    most = max(most, subgroupShuffleXor(most, {{ distance }}u));
    # endfor
    return most;
}
# endmacro
