//! The parameters that may follow a policy's name, as in `s3fifo:small=0.2:ghost=0.5`.
//!
//! A policy's constructor asks for each of its own, and any that is left over is refused.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::{Error, Result};

/// A multiple of the capacity. It is kept in millionths, so that 0.29 of 100 pages is 29.
#[derive(Clone, Copy)]
pub(super) struct Share(u32);

impl Share {
    const WHOLE: u32 = 1_000_000;

    pub const fn percent(percent: u32) -> Self {
        Self(percent * (Self::WHOLE / 100))
    }

    /// Rounds down.
    pub fn of(self, pages: usize) -> usize {
        let share = pages as u128 * u128::from(self.0) / u128::from(Self::WHOLE);
        share.try_into().unwrap_or(usize::MAX)
    }
}

pub(super) struct Parameters<'a> {
    policy: &'a str,
    given: Vec<(&'a str, &'a str)>,
    asked: Vec<&'static str>,
}

impl<'a> Parameters<'a> {
    pub fn parse(policy: &'a str, settings: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut parameters = Self { policy, given: Vec::new(), asked: Vec::new() };
        for setting in settings {
            let Some((name, value)) = setting.split_once('=').filter(|_| !setting.contains(','))
            else {
                return Err(Error::invalid(format!(
                    "{setting:?} is no parameter; write {policy}:NAME=VALUE, with a colon before each"
                )));
            };
            if parameters.take(name.trim()).is_some() {
                return Err(Error::invalid(format!("{policy}'s {:?} is given twice", name.trim())));
            }
            parameters.given.push((name.trim(), value.trim()));
        }
        Ok(parameters)
    }

    fn take(&mut self, name: &str) -> Option<&'a str> {
        let at = self.given.iter().position(|(given, _)| given.eq_ignore_ascii_case(name))?;
        Some(self.given.remove(at).1)
    }

    pub fn number<T: FromStr + PartialOrd + Display>(
        &mut self,
        name: &'static str,
        allowed: RangeInclusive<T>,
    ) -> Result<Option<T>> {
        self.asked.push(name);
        let Some(text) = self.take(name) else { return Ok(None) };
        let value = text.parse().ok().filter(|value| allowed.contains(value));
        value.map(Some).ok_or_else(|| {
            let whole = if "0.5".parse::<T>().is_ok() { "" } else { "whole " };
            Error::invalid(format!(
                "{}'s {name} must be a {whole}number from {} to {}, not {text:?}",
                self.policy,
                allowed.start(),
                allowed.end()
            ))
        })
    }

    /// A share from 0 to `most`.
    pub fn share(&mut self, name: &'static str, most: f64) -> Result<Option<Share>> {
        let share = self.number(name, 0.0..=most)?;
        Ok(share.map(|share| Share((share * f64::from(Share::WHOLE)).round() as u32)))
    }

    pub fn finish(self) -> Result<()> {
        let Some((name, _)) = self.given.first() else { return Ok(()) };
        let known = if self.asked.is_empty() { "none".to_owned() } else { self.asked.join(", ") };
        Err(Error::invalid(format!("{} has no parameter {name:?}; it takes {known}", self.policy)))
    }
}
