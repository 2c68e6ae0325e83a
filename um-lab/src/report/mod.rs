//! The HTML report: one page with no script and nothing to fetch.

mod advice;
mod figure;
mod map;

use std::fmt::{self, Write};

use um_core::format_size;

use crate::cost::why_no_times;
use crate::outcome::Outcome;
use figure::{Chart, Escaped, Unit, duration, grouped, series_class};
pub(crate) use map::PageMap;

/// All the runs behind a report. The subject is the first that the user asked for.
pub(crate) struct Study {
    pub asked: Vec<Outcome>,
    /// Each built-in live policy at the subject's capacity.
    pub rivals: Vec<Outcome>,
    /// Belady's policy at the subject's capacity.
    pub optimal: Outcome,
    /// Policy by policy, in ascending capacity.
    pub curves: Vec<Outcome>,
    pub maps: Vec<(Outcome, PageMap)>,
    pub distinct: u64,
    /// How many requests the counts leave out. The maps show them.
    pub warm_up: u64,
}

impl Study {
    pub fn advice(&self) -> String {
        advice::advice(self)
    }

    pub fn html(&self, trace: &str, reading: &str, warnings: &[String]) -> String {
        let mut out = String::new();
        self.write(&mut out, trace, reading, warnings).expect("a String takes any text");
        out
    }

    fn write(
        &self,
        out: &mut String,
        trace: &str,
        reading: &str,
        warnings: &[String],
    ) -> fmt::Result {
        let subject = &self.asked[0];
        let name = std::path::Path::new(trace).file_name().and_then(|name| name.to_str());
        let name = Escaped(name.unwrap_or(trace));
        let advice = self.advice();
        let (verdict, reason) = advice.split_once(':').unwrap_or((&advice, ""));
        write!(
            out,
            "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'>\
             <meta name='viewport' content='width=device-width, initial-scale=1'>\
             <title>um replay: {name}</title><style>\n{}</style></head><body><main>\n\
             <h1><span>um replay</span> {name}</h1>\
             <p class='facts'>{} requests{} for {} pages of {} ({} in all), with prefetch {}</p>\
             <p class='advice'><strong>{}:</strong>{}</p>\n",
            include_str!("style.css"),
            grouped(subject.requests),
            match self.warm_up {
                0 => String::new(),
                requests => format!(" (after a warm-up of {})", grouped(requests)),
            },
            grouped(self.distinct),
            format_size(subject.page_bytes),
            format_size(self.distinct.saturating_mul(subject.page_bytes)),
            Escaped(&subject.prefetch),
            Escaped(verdict),
            Escaped(reason)
        )?;
        warnings.iter().try_for_each(|text| {
            writeln!(out, "<p class='warning'>Warning: {}</p>", Escaped(text))
        })?;
        self.write_curves(out)?;
        self.write_maps(out)?;

        let is_asked = |other: &&Outcome| {
            self.asked
                .iter()
                .any(|asked| (&asked.policy, asked.capacity) == (&other.policy, other.capacity))
        };
        let others = self.rivals.iter().chain([&self.optimal]).filter(|other| !is_asked(other));
        let (mut here, elsewhere): (Vec<_>, Vec<_>) = self
            .asked
            .iter()
            .chain(others)
            .partition(|outcome| outcome.capacity == subject.capacity);
        here.sort_by_key(|outcome| (outcome.traffic(), outcome.policy != "belady"));
        write!(out, "<h2>Policies at {}</h2>", format_size(subject.budget_bytes()))?;
        self.write_table(out, &here)?;
        if !elsewhere.is_empty() {
            out.push_str("<h2>Other budgets</h2>");
            self.write_table(out, &elsewhere)?;
        }
        write!(out, "<p class='facts'>The trace has {}.</p>", Escaped(reading))?;
        if let Some(why) = why_no_times(subject.page_bytes) {
            write!(out, "<p class='facts'>No times are shown: {}.</p>", Escaped(&why))?;
        }
        out.write_str("</main></body></html>\n")
    }

    fn write_curves(&self, out: &mut String) -> fmt::Result {
        let curves: Vec<&[Outcome]> = self.curves.chunk_by(|a, b| a.policy == b.policy).collect();
        out.push_str("<header><h2>Against the budget</h2><ul class='legend'>");
        for (index, curve) in curves.iter().enumerate() {
            let name =
                if curve[0].policy == "belady" { "Belady (optimal)" } else { &curve[0].policy };
            write!(
                out,
                "<li><i class='line {}'></i>{}</li>",
                series_class(index, curve),
                Escaped(name)
            )?;
        }
        out.push_str("</ul></header><div class='pair'>");
        let first = match self.asked[0].step_seconds {
            Some(_) => Chart {
                title: "Time of a step",
                unit: Unit::Microseconds,
                value: |outcome| (outcome.step_seconds.unwrap_or(0.0) * 1e6) as u64,
            },
            None => Chart { title: "Misses", unit: Unit::Count, value: |outcome| outcome.misses },
        };
        for chart in [
            first,
            Chart { title: "Traffic, both ways", unit: Unit::Bytes, value: Outcome::traffic },
        ] {
            chart.draw(out, &curves, self.asked[0].budget_bytes())?;
        }
        out.write_str("</div>\n")
    }

    fn write_maps(&self, out: &mut String) -> fmt::Result {
        write!(
            out,
            "<header><h2>Pages over time at {}</h2><ul class='legend'>\
             <li><i class='m0'></i>hits</li>\
             <li><i class='m1'></i><i class='m2'></i><i class='m3'></i><i class='m4'></i>some to all miss</li>\
             <li><i class='e1'></i><i class='e2'></i><i class='e3'></i><i class='e4'></i>few to many evictions</li>\
             </ul></header>",
            format_size(self.asked[0].budget_bytes())
        )?;
        let peak = self.maps.iter().map(|(_, map)| map.peak()).max().unwrap_or(0);
        for (outcome, map) in &self.maps {
            let Outcome { policy, misses, evictions, .. } = outcome;
            out.push_str("<div class='pair'>");
            map.draw_requests(out, &format!("{policy}: accesses, {} misses", grouped(*misses)))?;
            map.draw_evictions(out, &format!("{policy}: {} evictions", grouped(*evictions)), peak)?;
            out.push_str("</div>\n");
        }
        Ok(())
    }

    fn write_table(&self, out: &mut String, outcomes: &[&Outcome]) -> fmt::Result {
        out.push_str(
            "<div class='scroll'><table><tr><th>Policy<th>Pages<th>Misses<th>Miss ratio\
             <th>Evictions<th>To device<th>To host",
        );
        let timed = why_no_times(self.asked[0].page_bytes).is_none();
        out.push_str(if timed { "<th>Remaps<th>Modelled time" } else { "" });
        let stepped = timed && self.asked[0].step_seconds.is_some();
        out.push_str(if stepped { "<th>A step</tr>" } else { "</tr>" });
        for outcome in outcomes {
            write!(
                out,
                "<tr{}><td>{}<td>{}<td>{}<td>{:.1}%<td>{}<td>{}<td>{}",
                if **outcome == self.asked[0] { " class='subject'" } else { "" },
                Escaped(&outcome.policy),
                grouped(outcome.capacity),
                grouped(outcome.misses),
                100.0 * outcome.misses as f64 / outcome.requests.max(1) as f64,
                grouped(outcome.evictions),
                format_size(outcome.bytes_to_device),
                format_size(outcome.bytes_to_host),
            )?;
            if timed {
                write!(
                    out,
                    "<td>{}<td>{:.4} s",
                    grouped(outcome.remaps),
                    outcome.modelled_seconds
                )?;
            }
            if stepped {
                write!(out, "<td>{}", outcome.step_seconds.map(duration).unwrap_or_default())?;
            }
            out.push_str("</tr>\n");
        }
        out.write_str("</table></div>\n")
    }
}
