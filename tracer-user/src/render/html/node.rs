//! Makes one run's section of the page: the verdict, and then the evidence for it.

use std::collections::BTreeSet;
use std::io;

use maud::{Markup, html};
use qptrace_detect::{Finding, Summary};
use qptrace_explain::Explanation;

use super::onset_log::OnsetLog;
use super::{Section, facts, list, or_dash, queue, table, tone, versions, waits};
use crate::render::explain::{self, Detail};
use crate::render::names::{self, counted};
use crate::render::terminal::printable;
use crate::render::timeline::Plot;
use crate::render::view::{Replayed, gravest_first};
use crate::render::{json, prose, text};

/// This many findings are shown with their evidence.
const MOST_IN_FULL: usize = 3;
/// The table of all findings has at most this many rows.
const MOST_ROWS: usize = 200;

pub(super) fn section(run: &Replayed, plots: &[Plot], onset_log: &OnsetLog) -> io::Result<Section> {
    let summary = run.detector.summary();
    let header = summary.header;
    let leading = leading_findings(&summary);
    let gravest = leading.first().copied();
    let caveats = [text::unobserved(&summary), run.warnings.clone()].concat();
    let jobs = qptrace_detect::fleet::waits::of_node(&summary);
    let body = html! {
        p.soft {
            "qptrace on " b { (printable(&header.host)) }
            ", from " (json::time(header, header.started))
            " for " (names::duration(summary.observed_for))
        }
        (verdicts(run, &summary, &leading))
        p { b { (printable(&prose::decision(&summary))) } }
        @if !caveats.is_empty() { div.verdict.warning { (list(&caveats)) } }
        (list(&prose::job::holdups(&jobs)))
        (waits::draw(&jobs))
        (queue::affected_queues(&run.detector, &summary, plots, gravest))
        @if let Some(gravest) = gravest { (onset_log.show(header, gravest)) }
        @if summary.finding_count() > 1 { h2 { "All findings" } (all_findings(&summary)) }
        @if let Some(log) = &run.kernel_log { h2 { "What the kernel's log says" } (kernel_log(log)?) }
        (facts::slowest_queues(&summary))
        h2 { "Coverage" } (facts::coverage(&summary)?)
        h2 { "Versions" } (versions::tables(&summary))
    };
    Ok(Section {
        node: run.node.clone(),
        title: format!("{}: {}", header.host, run.headline(&summary)),
        body,
    })
}

/// Returns the findings to show in full: the gravest, and then the gravest of each other verdict
/// that no other finding explains.
fn leading_findings<'a>(summary: &Summary<'a>) -> Vec<&'a Finding> {
    let mut verdicts = BTreeSet::new();
    let mut leading = Vec::new();
    for finding in gravest_first(summary) {
        let may_lead = leading.is_empty() || finding.parent.is_none();
        if may_lead && !verdicts.contains(&finding.verdict) {
            verdicts.insert(finding.verdict);
            leading.push(finding);
        }
    }
    leading.truncate(MOST_IN_FULL);
    leading
}

/// Returns a box with the run's answer, and a box for each further leading finding.
fn verdicts(run: &Replayed, summary: &Summary, leading: &[&Finding]) -> Markup {
    let tone = match leading.first() {
        Some(gravest) => gravest.severity.name(),
        None => tone(run.has_crashed, summary.is_complete()),
    };
    html! {
        div.verdict.(tone) {
            h1 { (printable(&run.headline(summary))) }
            @if let Some(gravest) = leading.first() { (evidence(summary, gravest)) }
        }
        @for finding in leading.iter().skip(1) {
            div.verdict.(finding.severity.name()) {
                h3 { (printable(&prose::headline(finding))) }
                (evidence(summary, finding))
            }
        }
    }
}

fn evidence(summary: &Summary, finding: &Finding) -> Markup {
    let prose = prose::prose(finding);
    let since = if finding.age_is_lower_bound {
        "since before"
    } else if finding.evidence.unobserved_ms().is_some() {
        "at some time after"
    } else {
        "since"
    };
    let with_same_verdict = summary
        .findings
        .iter()
        .filter(|other| other.verdict == finding.verdict && other.parent.is_none())
        .count();
    let alike = with_same_verdict.saturating_sub(1);
    let ending = prose::ending(finding).unwrap_or("It had not ended when the trace did".to_owned());
    html! {
        p.soft {
            span.tag { (finding.verdict.name()) }
            " · " (finding.severity.name())
            " · scope " (finding.scope.name())
            " · " (since) " " (json::time(summary.header, finding.since))
            " · finding " (finding.id.0)
            @if alike > 0 {
                ", and " (alike) " more like it"
                @if summary.findings_left_out > 0 { " among those kept" }
            }
        }
        (list(&prose.evidence))
        p { (printable(&ending)) "." }
        p { b { (printable(&prose.next_in_report)) } }
    }
}

fn all_findings(summary: &Summary) -> Markup {
    let count = summary.finding_count();
    let mut findings = gravest_first(summary);
    findings.truncate(MOST_ROWS);
    let left_out = count.saturating_sub(findings.len() as u64);
    let rows = findings.iter().map(|finding| {
        [
            finding.id.0.to_string(),
            names::clock(summary.header, finding.since),
            finding.verdict.name().to_owned(),
            or_dash(finding.parent.map(|parent| parent.0)),
            finding.outcome.name().to_owned(),
            prose::headline(finding),
        ]
    });
    html! {
        p.soft { (counted(count, "finding")) ", the gravest first." }
        (table(&["#", "Since", "Verdict", "Part of", "Outcome", "Finding"], rows))
        @if left_out > 0 { p.soft { "and " (left_out) " more; --json lists them all" } }
    }
}

fn kernel_log(log: &Explanation) -> io::Result<Markup> {
    if log.events.is_empty() {
        return Ok(html! { p { "It shows nothing of note." } });
    }
    let mut text = Vec::new();
    explain::text(&mut text, log, Detail::Brief)?;
    Ok(html! { pre { (String::from_utf8_lossy(&text)) } })
}
