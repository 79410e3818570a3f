//! What `tenstow plan --context` says beyond the plan of a run.

use serde_json::Value;
use tenstow::DecoderPlan;

/// What was planned, for a context of `wanted` tokens, and under a limit the longest context that fits.
pub fn subject(plan: &DecoderPlan, wanted: usize) -> String {
    let bound = if plan.context < wanted { ", the most that the model has," } else { "" };
    let verdict = match (plan.longest_context, plan.fits) {
        (None, _) => return format!("A context of {}{}.", tokens(plan.context), bound.trim_end_matches(',')),
        (Some(0), _) => "does not fit, nor does any other".into(),
        (Some(longest), true) => format!("fits; the longest that does is {longest}"),
        (Some(longest), false) => format!("does not fit; the longest that does is {longest}"),
    };
    format!("A context of {}{bound} {verdict}.", tokens(plan.context))
}

pub fn tokens(count: usize) -> String {
    format!("{count} token{}", if count == 1 { "" } else { "s" })
}

pub fn add_keys(plan: &DecoderPlan, json: &mut Value) {
    json["context"] = plan.context.into();
    json["cache"] = plan.cache.to_string().into();
    json["cache_bytes"] = plan.cache_bytes.into();
    json["piece"] = plan.piece.into();
    json["fits"] = plan.fits.into();
    json["longest_context"] = plan.longest_context.into();
}
