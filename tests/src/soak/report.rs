//! The results of a soak test.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use super::fault::{Fault, Injection};
use super::run::SoakRun;

pub struct SoakReport {
    pub item_count: u64,
    run_count: u32,
    failed_start_count: u32,
    injection_counts: BTreeMap<Fault, usize>,
    longest_stall_by_fault: BTreeMap<Fault, Duration>,
    started_at: Instant,
}

impl Default for SoakReport {
    fn default() -> Self {
        let (injection_counts, stalls) = Default::default();
        Self {
            item_count: 0,
            run_count: 0,
            failed_start_count: 0,
            injection_counts,
            longest_stall_by_fault: stalls,
            started_at: Instant::now(),
        }
    }
}

impl SoakReport {
    pub fn fault_count(&self) -> usize {
        self.injection_counts.values().sum()
    }

    /// Adds a run that passed its check, with those of `injections` that occurred while it was unfinished.
    pub(super) fn add_run(&mut self, soak_run: &SoakRun<'_>, injections: &[Injection]) {
        for injection in
            injections.iter().filter(|injection| soak_run.was_unfinished_at(injection.injected_at))
        {
            *self.injection_counts.entry(injection.fault).or_default() += 1;
        }
        self.run_count += 1;
        self.item_count += soak_run.job.item_count;
        self.failed_start_count += soak_run.failed_start_count.get();
        eprintln!("{}; the last was {}", self.format_totals(), soak_run.job.description);
    }

    pub(super) fn record_stall(&mut self, soak_run: &SoakRun<'_>, injection: &Injection) {
        self.longest_stall_by_fault.insert(
            injection.fault,
            soak_run.find_longest_stall_after(injection.servers_restored_at),
        );
    }

    fn format_totals(&self) -> String {
        let (fault_count, seconds) = (self.fault_count(), self.started_at.elapsed().as_secs());
        format!(
            "{seconds} s: {fault_count} faults over {} items in {} verified runs",
            self.item_count, self.run_count
        )
    }
}

impl fmt::Display for SoakReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (fault, injection_count) in &self.injection_counts {
            write!(out, "{:<28}{injection_count:>5}", format!("{fault:?}"))?;
            if let Some(stall) = self.longest_stall_by_fault.get(fault) {
                write!(
                    out,
                    "  longest stall after the servers were restored: {:>4.1} s",
                    stall.as_secs_f64()
                )?;
            }
            writeln!(out)?;
        }
        let failed_start_count = self.failed_start_count;
        write!(
            out,
            "{}; {failed_start_count} starts of the producer found a server unreachable",
            self.format_totals()
        )
    }
}
