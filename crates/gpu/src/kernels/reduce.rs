//! Reductions. Where the results are too few to fill the device, a first call reduces parts and a second combines them.

use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{Launch, Layout, Result, ensure};

use super::call::KernelCall;
use super::expressions::{binary, compute_type, constant};
use super::rows::accumulating;
use super::target::Target;

/// The elements that a work-item takes before a second call is worth its launch, and the least that it takes in a part.
const SHORT: usize = 32;
const SHORTEST_PART: usize = 4;
/// The work-items that keep a compute unit busy.
const ITEMS_PER_UNIT: usize = 1024;

/// The work-items that share a result of `count` elements: one, eight or a whole work-group.
fn team(target: Target, count: usize, is_contiguous: bool) -> usize {
    match count {
        _ if !is_contiguous => 1,
        ..8 => 1,
        8..256 => 8,
        _ => target.usual_work_group(),
    }
}

pub fn reduce(target: Target, op: Reduction, axes: usize, launch: Launch<'_>) -> Result<Vec<KernelCall>> {
    let (input, (combine, start)) = (&launch.inputs[0].layout, op.combiner(launch.inputs[0].dtype));
    let kept = input.rank() - axes;
    let mut reduced = [Layout { offset: 0, ..input.select_axes(kept..input.rank()) }];
    let mut results = [input.select_axes(0..kept), launch.output().layout.clone()];
    let (count, outputs) = (reduced[0].len(), results[0].len());
    let is_arg = matches!(op, Reduction::ArgMax | Reduction::ArgMin);
    ensure!(!(is_arg && count == 0), InvalidInput, "an empty axis has no largest or smallest element");
    if !is_arg {
        Layout::sort_axes(&mut reduced);
    }
    Layout::merge_axes(&mut reduced, 1);
    Layout::sort_axes(&mut results);

    // A team follows memory along the reduced axes. Otherwise neighbouring results do, if there are enough of them.
    let first_team = team(target, count, reduced[0].strides.last() == Some(&1) || outputs < 8);
    let wanted = (target.units * ITEMS_PER_UNIT).div_ceil(outputs * first_team);
    let parts = if count > SHORT * first_team { wanted.min(count / (SHORTEST_PART * first_team)) } else { 1 };

    let stage = |reads_parts: bool, team: usize| {
        let (mut call, accumulator) = accumulating(include_str!("source/reduce.cl"), combine, launch);
        let (length, splits) = if reads_parts { (parts, 1) } else { (count, parts) };
        call.space("reduced", &mut reduced.clone());
        call.space("results", &mut results.clone());
        call.ints(["count", "length", "outputs", "splits"], [count, length, outputs, splits]);
        call.int("split_size", length.div_ceil(splits).next_multiple_of(team));
        call.defines(
            ["READS_PARTS", "WRITES_PARTS", "IS_FLAT"],
            [reads_parts, splits > 1, reduced[0].rank() == 1].map(u8::from),
        );
        call.define("START", constant(accumulator, start));
        let take = match op {
            Reduction::L1Norm => "total + fabs(value)",
            Reduction::L2Norm => "hypot(total, value)",
            Reduction::SumOfSquares if !reads_parts => "total + value * value",
            _ => "COMBINE(total, value)",
        };
        call.define("WITH_ELEMENT(total, value)", format_args!("({take})"));
        let join = if op == Reduction::L2Norm { take } else { "COMBINE(total, value)" };
        call.define("WITH_TOTAL(total, value)", format_args!("({join})"));
        if parts > 1 {
            // Each part has eight bytes for its total, and the places of the best elements follow all those.
            let bytes = 12 * parts * outputs;
            call.scratch("totals", compute_type(accumulator), bytes);
            call.scratch("places", "int", bytes);
            call.int("first_place", 2 * parts * outputs);
        }
        let result = match op {
            Reduction::Mean => binary(Binary::Div, accumulator, "total", "((Total)max(p.count, 1))"),
            _ => if is_arg { "best" } else { "total" }.into(),
        };
        call.define("RESULT(total, best)", format_args!("({result})"));
        if is_arg {
            call.define("BEATS", if op == Reduction::ArgMax { ">" } else { "<" });
        }
        if team > 8 {
            call.define("TEAM", "WORK_GROUP_SIZE");
            return call.work_groups(outputs * splits, team);
        }
        call.define("TEAM", team);
        call.items(outputs * splits * team)
    };
    let second = (parts > 1)
        .then(|| stage(true, team(target, if parts >= 64 { parts.max(256) } else { parts }, outputs < 4096)));
    Ok([stage(false, first_team)].into_iter().chain(second).collect())
}
