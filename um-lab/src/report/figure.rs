//! Line charts as inline SVG, and the text that goes into them.
//!
//! They are written out directly, since styling by class (dark mode, a line that stands out under
//! the pointer) and a tooltip on each point are beyond the plotting crates' SVG.

use std::fmt::{self, Display, Write};

use um_core::format_size;

use crate::outcome::Outcome;

const LEFT: f64 = 58.0;
const RIGHT: f64 = 508.0;
const TOP: f64 = 18.0;
const BOTTOM: f64 = 232.0;

/// Text that stays text in HTML, inside attributes too.
pub(super) struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            _ => f.write_char(c),
        })
    }
}

/// A count to three or so digits: `950`, `12.5k`, `3M`.
pub(super) fn compact(count: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (unit, suffix) = units.into_iter().find(|(unit, _)| count >= *unit).unwrap_or((1.0, ""));
    format!("{}{suffix}", (count / unit * 10.0).round() / 10.0)
}

/// A time to three or so digits: `0.25 ms`, `335 ms`, `1.62 s`.
pub(super) fn duration(seconds: f64) -> String {
    let (value, unit) = if seconds < 1.0 { (seconds * 1e3, "ms") } else { (seconds, "s") };
    let scale = 10f64.powf((2.0 - value.log10().floor()).clamp(0.0, 3.0));
    format!("{} {unit}", (value * scale).round() / scale)
}

/// A count with commas between its thousands.
pub(super) fn grouped(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

/// The class that gives the `index`th curve its colour.
pub(super) fn series_class(index: usize, curve: &[Outcome]) -> String {
    if curve[0].policy == "belady" { "optimal".to_owned() } else { format!("s{}", index % 12) }
}

/// What an axis measures.
#[derive(Clone, Copy)]
pub(super) enum Unit {
    Count,
    Bytes,
    Microseconds,
}

/// An axis from 0, with at most six round steps.
struct Axis {
    unit: Unit,
    step: f64,
    end: f64,
}

impl Axis {
    fn new(unit: Unit, largest: u64) -> Self {
        let rough = (largest as f64 / 6.0).max(1.0);
        let scale = match unit {
            Unit::Count | Unit::Microseconds => 1.0,
            Unit::Bytes => 1024f64.powf(rough.log(1024.0).floor()),
        };
        let decade = scale * 10f64.powf((rough / scale).log10().floor());
        let step = [1.0, 2.0, 5.0].map(|n| n * decade).into_iter().find(|step| *step >= rough);
        let step = step.unwrap_or(10.0 * decade);
        // Above 100 of a unit, powers of two give round labels on both sides of the next unit.
        let binary = matches!(unit, Unit::Bytes) && step / scale > 100.0;
        let step = if binary { 2f64.powf(rough.log2().ceil()) } else { step };
        Self { unit, step, end: (largest as f64).max(1.0) }
    }

    /// Each tick's share of the axis, and its label.
    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let values = (0..).map(|n| f64::from(n) * self.step).take_while(|value| *value <= self.end);
        values.map(|value| match self.unit {
            Unit::Bytes if value > 0.0 => (value / self.end, format_size(value as u64)),
            Unit::Microseconds if value > 0.0 => (value / self.end, duration(value / 1e6)),
            _ => (value / self.end, compact(value)),
        })
    }
}

/// One figure of each curve against the budget.
pub(super) struct Chart<'a> {
    pub title: &'a str,
    pub unit: Unit,
    pub value: fn(&Outcome) -> u64,
}

impl Chart<'_> {
    /// `marked` is the budget in question, in bytes.
    pub fn draw(&self, out: &mut String, curves: &[&[Outcome]], marked: u64) -> fmt::Result {
        let largest = |value: fn(&Outcome) -> u64| {
            curves.iter().copied().flatten().map(value).max().unwrap_or(0)
        };
        let across = Axis::new(Unit::Bytes, largest(Outcome::budget_bytes));
        let mut up = Axis::new(self.unit, largest(self.value));
        up.end = (up.end / up.step).ceil() * up.step;
        let x = |share: f64| LEFT + share * (RIGHT - LEFT);
        let y = |share: f64| BOTTOM - share * (BOTTOM - TOP);
        let place = |point: &Outcome| {
            (x(point.budget_bytes() as f64 / across.end), y((self.value)(point) as f64 / up.end))
        };

        let title = self.title;
        write!(
            out,
            "<figure><figcaption>{title}</figcaption><svg viewBox='0 0 530 272' role='img' aria-label='{title}'>"
        )?;
        for (share, label) in up.ticks() {
            let y = y(share);
            write!(
                out,
                "<path class='grid' d='M{LEFT} {y:.1}H{RIGHT}'/><text class='end' x='52' y='{:.1}'>{label}</text>",
                y + 4.0
            )?;
        }
        for (share, label) in across.ticks() {
            let x = x(share);
            write!(
                out,
                "<path class='grid' d='M{x:.1} {BOTTOM}v5'/><text class='mid' x='{x:.1}' y='250'>{label}</text>"
            )?;
        }
        let marked = x(marked as f64 / across.end);
        write!(
            out,
            "<text class='mid' x='283' y='268'>budget</text>\
             <path class='marked' d='M{marked:.1} {TOP}V{BOTTOM}'/>\
             <text class='mid' x='{:.1}' y='11'>this budget</text>",
            marked.min(495.0)
        )?;
        for (index, curve) in curves.iter().enumerate() {
            write!(out, "<g class='series {}'><polyline points='", series_class(index, curve))?;
            curve.iter().map(place).try_for_each(|(x, y)| write!(out, "{x:.1},{y:.1} "))?;
            out.push_str("'/>");
            for point in *curve {
                let (x, y) = place(point);
                write!(
                    out,
                    "<circle cx='{x:.1}' cy='{y:.1}' r='2.4'><title>{} at {}: {} misses, {} copied{}</title></circle>",
                    Escaped(&point.policy),
                    format_size(point.budget_bytes()),
                    grouped(point.misses),
                    format_size(point.traffic()),
                    point
                        .step_seconds
                        .map(|time| format!(", {} a step", duration(time)))
                        .unwrap_or_default()
                )?;
            }
            out.push_str("</g>");
        }
        out.write_str("</svg></figure>")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_have_round_labels() {
        let labels = |unit, largest| {
            Axis::new(unit, largest).ticks().map(|(_, label)| label).collect::<Vec<_>>()
        };
        assert_eq!(labels(Unit::Count, 9047), ["0", "2k", "4k", "6k", "8k"]);
        assert_eq!(labels(Unit::Count, 0), ["0", "1"]);
        assert_eq!(labels(Unit::Bytes, 2 << 30), ["0", "512 MiB", "1 GiB", "1.5 GiB", "2 GiB"]);
        assert_eq!(labels(Unit::Bytes, 45 << 30), ["0", "10 GiB", "20 GiB", "30 GiB", "40 GiB"]);
        assert_eq!(grouped(1_002_030), "1,002,030");
    }
}
