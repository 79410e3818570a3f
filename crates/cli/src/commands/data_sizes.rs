//! How `plan` and `run` report the sizes that depend on data.

use serde_json::{Value, json};
use tenstow::{DataSize, Plan};

use crate::report::table;

/// The most sizes that the text of a plan lists.
const MAX_LISTED: usize = 12;

pub fn entry(DataSize { name, node, bound, .. }: &DataSize) -> Value {
    json!({"name": name, "node": node, "bound": bound})
}

/// The entry of a size after a run. One that the run did not get to has the value 0.
pub fn entry_with_value(size: &DataSize) -> Value {
    let mut entry = entry(size);
    entry["value"] = size.value.unwrap_or(0).into();
    entry
}

/// What the figures of a plan that is not exact mean.
pub fn caveat(plan: &Plan) -> Option<&'static str> {
    (!plan.exact).then_some(match plan.upper_bound {
        true => "Sizes that depend on data are taken at their bounds: a run within those needs at most this much.",
        false => "A size or a branch depends on data, and the plan ends there: a run needs at least this much.",
    })
}

/// Says how to make a plan an upper bound, if it is none and can be.
pub fn advice(plan: &Plan, assumed: &[(String, i64)]) -> Option<String> {
    let is_free = |size: &&DataSize| size.bound.is_none() && assumed.iter().all(|(name, _)| *name != size.name);
    let free: Vec<_> = plan.data_sizes.iter().filter(is_free).collect();
    let rows = free.iter().take(MAX_LISTED).map(|size| [String::new(), size.name.clone(), size.node.clone()]);
    let more = if free.len() > MAX_LISTED { "  and more, which --json lists\n" } else { "" };
    match free.is_empty() {
        _ if plan.upper_bound || plan.data_sizes.is_empty() => None,
        true => {
            assumed.is_empty().then(|| "The model bounds each such size, and --upper-bound plans for that.\n".into())
        }
        false => Some(format!(
            "For an upper bound, give --assume NAME=N for these, from the first on:\n{}{more}",
            table("<<<", rows)
        )),
    }
}
