//! Each optimizer group's learning rate: the config's schedule, unless the caller has set another.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

use super::Partition;
use crate::agreement::agree;
use crate::error::{Error, Result, warn};
use crate::optimizer::Group;

/// A group's name, or `None` for the default group.
type Name = Option<String>;

enum Rate {
    Fixed(f64),
    Schedule(Box<dyn Fn(u64) -> f64 + Send>),
    /// The run that is resumed had a schedule of the caller's, which no checkpoint can hold.
    Awaited,
}

pub(super) struct Rates {
    pub groups: BTreeMap<String, Group>,
    set: BTreeMap<Name, Rate>,
    last: StepRates,
}

/// Every group's rate in one step.
#[derive(Default)]
pub(super) struct StepRates(Vec<(Name, f64)>);

impl StepRates {
    pub fn fingerprint(&self) -> u64 {
        xxh3_64(format!("{:?}", self.0).as_bytes())
    }

    fn of(&self, group: Option<&str>) -> Option<f64> {
        self.0.iter().find(|rate| rate.0.as_deref() == group).map(|rate| rate.1)
    }
}

fn describe(group: &Name) -> String {
    group.as_ref().map_or("the default group".into(), |name| format!("group `{name}`"))
}

impl Rates {
    pub fn new(groups: BTreeMap<String, Group>) -> Self {
        Self { groups, set: BTreeMap::new(), last: StepRates::default() }
    }

    /// The rate of a group that is defined, in the present or the last step.
    pub fn of(&self, group: Option<&str>) -> f64 {
        self.last.of(group).expect("a step starts by finding every group's rate")
    }

    /// Whether a group was defined with a rate of its own. Setting one does not change that, so that a rate which is
    /// read and set again means the same.
    pub fn is_own(&self, group: Option<&str>) -> bool {
        group.is_some_and(|name| self.groups[name].lr.is_some())
    }

    pub fn largest(&self) -> f64 {
        self.last.0.iter().map(|rate| rate.1).fold(0.0, f64::max)
    }

    /// What a checkpoint holds: each group that was set, with its rate if that is fixed.
    pub fn saved(&self) -> Vec<(Name, Option<f64>)> {
        let fixed = |rate: &Rate| if let Rate::Fixed(lr) = rate { Some(*lr) } else { None };
        self.set.iter().map(|(group, rate)| (group.clone(), fixed(rate))).collect()
    }

    /// Undoes [`saved`](Self::saved). One rank `reports` the groups that are no longer defined.
    pub fn restore(&mut self, saved: &[(Name, Option<f64>)], reports: bool) {
        for (group, lr) in saved {
            if self.name(group.as_deref()).is_ok() {
                self.set.insert(group.clone(), lr.map_or(Rate::Awaited, Rate::Fixed));
            } else if reports {
                warn(&format!(
                    "the checkpoint's rate for {} is dropped, since no such group is defined",
                    describe(group)
                ));
            }
        }
    }

    fn name(&self, group: Option<&str>) -> Result<Name> {
        match group {
            Some(name) if !self.groups.contains_key(name) => Err(Error::Layout(format!(
                "there is no optimizer group `{name}`; use `None` for the default group, or one that `Setup::group` \
                 defined: {:?}",
                self.groups.keys().collect::<Vec<_>>()
            ))),
            _ => Ok(group.map(str::to_owned)),
        }
    }

    fn set_at(&self, group: &Name, updates: u64) -> Option<f64> {
        self.set.get(group).map(|rate| match rate {
            Rate::Fixed(lr) => *lr,
            Rate::Schedule(schedule) => schedule(updates),
            Rate::Awaited => f64::NAN,
        })
    }
}

fn check(group: &Name, lr: f64) -> Result<()> {
    if lr.is_finite() && lr >= 0.0 {
        return Ok(());
    }
    Err(Error::Layout(format!(
        "the learning rate of {} is {lr}; use a finite one from 0 up",
        describe(group)
    )))
}

impl Partition {
    /// Fixes a group's learning rate from the next step on, in place of the config's schedule. With `None` for the
    /// rate, the group follows the config again.
    ///
    /// `None` names the default group. Groups that were not set follow it, in the ratio of their
    /// [own rate](crate::Group::lr) to the config's. All ranks must set the same, which the step checks. Checkpoints
    /// hold the rate.
    ///
    /// ```
    /// # use zero_partition::{Config, Group, Job, Setup};
    /// # let (comm, config) = (Job::new().join()?, Config::default());
    /// let mut partition = Setup::new(&comm, &config).group("head", Group::new()).partition(Vec::new())?;
    /// partition.set_lr(None, 0.5)?;
    /// partition.set_lr(Some("head"), 0.125)?;
    /// assert_eq!(partition.step()?.lr(), 0.5);
    /// assert_eq!(partition.last_lr(Some("head"))?, 0.125);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If no such group is defined, or the rate is negative or not finite.
    pub fn set_lr(&mut self, group: Option<&str>, lr: impl Into<Option<f64>>) -> Result<()> {
        let group = self.rates.name(group)?;
        match lr.into() {
            Some(lr) => check(&group, lr).map(|()| self.rates.set.insert(group, Rate::Fixed(lr)))?,
            None => self.rates.set.remove(&group),
        };
        Ok(())
    }

    /// Like [`set_lr`](Self::set_lr), with the rate as a function of the number of [updates](Self::updates) so far.
    /// A skipped step does not advance it.
    ///
    /// A checkpoint cannot hold a function, so a resumed run refuses to step until the group is set again.
    ///
    /// ```
    /// # use zero_partition::{Buffer, Config, DType, Job, ParamId, ParamSpec, Setup};
    /// # let (comm, config) = (Job::new().join()?, Config::default());
    /// # let mut partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [1], DType::F32)])?;
    /// partition.set_schedule(None, |updates| 0.5 / (updates + 1) as f64)?;
    /// for lr in [0.5, 0.25] {
    ///     partition.reduce_scatter(vec![(ParamId::new(0), Some(Buffer::from_vec(vec![1f32])))])?;
    ///     assert_eq!(partition.step()?.lr(), lr);
    /// }
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If no such group is defined. A rate that is negative or not finite refuses its step.
    #[doc(alias = "LambdaLR", alias = "lr_scheduler")]
    pub fn set_schedule(
        &mut self,
        group: Option<&str>,
        lr: impl Fn(u64) -> f64 + Send + 'static,
    ) -> Result<()> {
        let group = self.rates.name(group)?;
        self.rates.set.insert(group, Rate::Schedule(Box::new(lr)));
        Ok(())
    }

    /// The learning rate that a group had in this job's last step, or will have in its first.
    /// [`set_lr`](Self::set_lr) has an example. Under Muon, `muon_lr` and `adam_lr` keep their ratios to it, unless the
    /// group was defined with a [rate of its own](crate::Group::lr).
    ///
    /// # Errors
    /// If no such group is defined.
    pub fn last_lr(&self, group: Option<&str>) -> Result<f64> {
        self.rates.name(group)?;
        Ok(self.rates.last.of(group).or_else(|| self.next_rates().of(group)).expect("the group is defined"))
    }

    pub(super) fn next_rates(&self) -> StepRates {
        let (base, default) = (self.config.optimizer().lr(), self.rates.set_at(&None, self.updates));
        let follow = |own: Option<f64>| match (own, default) {
            // If the config's rate is 0 too, the schedule could not tell this group from the default one.
            (Some(0.0), _) => 0.0,
            (None, Some(default)) => default,
            (Some(own), Some(default)) if base > 0.0 => default * (own / base),
            _ => self.schedule.lr(own.unwrap_or(base), self.updates),
        };
        let named = self.rates.groups.iter().map(|(name, group)| {
            let name = Some(name.clone());
            let lr = self.rates.set_at(&name, self.updates).unwrap_or_else(|| follow(group.lr));
            (name, lr)
        });
        StepRates([(None, follow(None))].into_iter().chain(named).collect())
    }

    /// Collective: makes `rates` the step's, if they are the `same` on all ranks and can be used.
    pub(super) fn adopt_rates(&mut self, rates: StepRates, same: bool) -> Result<()> {
        if !same {
            let fact = |(group, lr): &(Name, f64)| {
                (format!("the learning rate of {}", describe(group)), lr.to_string())
            };
            agree(&self.topology.world, rates.0.iter().map(fact).collect())?;
        }
        if let Some((group, _)) = self.rates.set.iter().find(|set| matches!(set.1, Rate::Awaited)) {
            return Err(Error::Layout(format!(
                "the checkpoint's run gave {} a schedule of its own; call `set_schedule` again, or `set_lr`",
                describe(group)
            )));
        }
        let mut set = rates.0.iter().filter(|rate| self.rates.set.contains_key(&rate.0));
        set.try_for_each(|(group, lr)| check(group, *lr))?;
        self.rates.last = rates;
        Ok(())
    }
}
