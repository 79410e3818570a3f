//! The plan as one self-contained page. Every name comes from the model's file, and so passes through [`escape`].

use tenstow_core::text;
use tenstow_vm::ArenaAllocation;

use super::summary::Summary;

/// The page's style has this many colours, and a grey for the rest.
const COLOURS: usize = 7;

fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")];
    entities.iter().fold(text.into(), |text, (letter, entity)| text.replace(letter, entity))
}

fn percent(part: usize, whole: usize) -> String {
    format!("{:.4}%", 100.0 * part as f64 / whole.max(1) as f64)
}

fn table_row<const N: usize>(cells: [String; N]) -> String {
    format!("<tr>{}</tr>\n", cells.map(|cell| format!("<td>{cell}</td>")).concat())
}

pub fn draw(title: &str, subject: &str, caveat: Option<&str>, devices: &[Summary<'_>]) -> String {
    let (title, subject, caveat) = (escape(title), escape(subject), caveat.unwrap_or(""));
    let (style, script) = (include_str!("page.css"), include_str!("page.js"));
    let sections: String = devices.iter().map(section).collect();
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
        <meta name=\"viewport\" content=\"width=device-width\">\n\
        <title>Memory plan of {title}</title>\n<style>\n{style}</style>\n\
        <h1>{title}</h1>\n<p>{subject}</p>\n<p>{caveat}</p>\n{sections}<script>\n{script}</script>\n</html>\n"
    )
}

fn section(summary: &Summary<'_>) -> String {
    let sizes = summary.parts().into_iter().chain(summary.totals()).map(|row| {
        let bar = format!(
            "<i style=\"width:{}\"></i>",
            percent(row.bytes.min(summary.plan.peak_bytes), summary.plan.peak_bytes)
        );
        table_row([row.label.into(), text::size(row.bytes), bar])
    });
    let largest = summary.largest.iter().map(|allocation| {
        table_row([text::size(allocation.lifetime.bytes), allocation.contents(), escape(&allocation.node)])
    });
    let (picture, largest) = match summary.steps {
        0 => Default::default(),
        _ => (
            arena(summary),
            format!(
                "<table class=\"largest\"><caption>{}</caption>\n{}</table>",
                summary.fullest(),
                largest.collect::<String>()
            ),
        ),
    };
    format!(
        "<section>\n<h2>{}</h2>\n{picture}<div class=\"tables\">\n\
        <table class=\"sizes\"><caption>Memory</caption>\n{}</table>\n{largest}</div>\n{}</section>\n",
        escape(&summary.headline()),
        sizes.collect::<String>(),
        summary.fallbacks().map(|sentence| format!("<p>{}</p>\n", escape(&sentence))).collect::<String>()
    )
}

/// The allocation's primitive, without what was fused into it.
fn kind(allocation: &ArenaAllocation) -> &str {
    allocation
        .operation
        .split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
        .next()
        .unwrap_or_default()
}

/// The kinds of allocation, by how much of the picture they cover.
fn kinds(allocations: &[ArenaAllocation]) -> Vec<&str> {
    let mut areas = std::collections::BTreeMap::<_, f64>::new();
    for allocation @ ArenaAllocation { lifetime, .. } in allocations {
        *areas.entry(kind(allocation)).or_default() +=
            lifetime.bytes as f64 * (lifetime.last - lifetime.first + 1) as f64;
    }
    let mut kinds: Vec<_> = areas.keys().copied().collect();
    kinds.sort_by(|a, b| areas[b].total_cmp(&areas[a]));
    kinds
}

/// Draws the arena, with steps across and offsets up.
fn arena(&Summary { plan, steps, fullest_step, .. }: &Summary<'_>) -> String {
    let (kinds, height) = (kinds(plan.__allocations()), plan.arena_bytes);
    let block = |allocation @ &ArenaAllocation { offset, lifetime, .. }: &ArenaAllocation| {
        let (first, last) = (lifetime.first, lifetime.last);
        let colour = kinds.iter().take(COLOURS).position(|&listed| listed == kind(allocation)).unwrap_or(COLOURS);
        let [left, width] = [first, last - first + 1].map(|count| percent(count, steps));
        let [bottom, tall] = [offset, lifetime.bytes].map(|bytes| percent(bytes, height));
        let [size, at] = [lifetime.bytes, offset].map(text::size);
        let (node, operation, contents) = (&allocation.node, &allocation.operation, allocation.contents());
        let title = format!("{node} · {operation} · {contents} · {size} at {at} · steps {} to {}", first + 1, last + 1);
        let place = format!("left:{left};width:{width};bottom:{bottom};height:{tall}");
        format!("<b class=\"c{colour}\" style=\"{place}\" title=\"{}\"></b>\n", escape(&title))
    };
    let (blocks, labels): (String, _) = (plan.__allocations().iter().map(block).collect(), kinds.iter().take(COLOURS));
    let legend: String = labels
        .chain(kinds.get(COLOURS).map(|_| &"others"))
        .enumerate()
        .map(|(colour, kind)| format!("<span><i class=\"c{colour}\"></i>{kind}</span>"))
        .collect();
    let up = ticks((height / 5).max(1).next_power_of_two(), height)
        .map(|bytes| format!("<u style=\"bottom:{}\">{}</u>", percent(bytes, height), text::size(bytes)));
    let across = ticks(round_spacing(steps.div_ceil(10)), steps)
        .map(|step| format!("<s style=\"left:{}\">{step}</s>", percent(step, steps)));
    let fullest = percent(2 * fullest_step + 1, 2 * steps);
    format!(
        "<figure>\n<div class=\"legend\"><span>The arena by step and offset:</span>{legend}</div>\n\
        <div class=\"arena\">{}\n{blocks}<em style=\"left:{fullest}\">fullest</em></div>\n\
        <figcaption>Point at a block to see what it holds.</figcaption>\n</figure>\n",
        up.chain(across).collect::<String>()
    )
}

fn ticks(spacing: usize, end: usize) -> impl Iterator<Item = usize> {
    (0..=end).step_by(spacing)
}

/// The first of 1, 2, 5, 10, 20 and so on that is at least `least`.
fn round_spacing(least: usize) -> usize {
    let power = 10usize.pow(least.max(1).ilog10());
    [1, 2, 5].into_iter().map(|digit| digit * power).find(|&spacing| spacing >= least).unwrap_or(10 * power)
}
