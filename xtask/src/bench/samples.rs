//! The median and spread of repeated measurements.

use std::fmt;

/// Shown as `median (least to greatest)`, with the precision that the format asks for.
#[derive(Clone, Debug)]
pub struct Samples {
    sorted: Vec<f64>,
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut sorted = Vec::from_iter(values);
        sorted.sort_by(f64::total_cmp);
        Self { sorted }
    }
}

impl Samples {
    pub fn median(&self) -> f64 {
        match self.sorted.len() {
            0 => f64::NAN,
            count => f64::midpoint(self.sorted[(count - 1) / 2], self.sorted[count / 2]),
        }
    }

    /// The lower and the upper quartile.
    pub fn middle_half(&self) -> [f64; 2] {
        [1, 3].map(|quarters| self.sorted.get(self.sorted.len() * quarters / 4).copied().unwrap_or(f64::NAN))
    }

    pub fn min(&self) -> f64 {
        self.sorted.first().copied().unwrap_or(f64::NAN)
    }

    pub fn max(&self) -> f64 {
        self.sorted.last().copied().unwrap_or(f64::NAN)
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let digits = f.precision().unwrap_or(1);
        write!(f, "{:.digits$} ({:.digits$} to {:.digits$})", self.median(), self.min(), self.max())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shows_the_median_and_the_spread() {
        assert_eq!(format!("{:.0}", Samples::from_iter([9.0, 1.0, 2.0])), "2 (1 to 9)");
        assert_eq!(Samples::from_iter([9.0, 1.0, 2.0, 3.0]).to_string(), "2.5 (1.0 to 9.0)");
    }
}
