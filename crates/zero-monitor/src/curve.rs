//! The loss curve, as an SVG picture.

use std::fmt::{self, Display, Formatter};

use crate::scalars::{Scalar, Scalars};

const WIDTH: f64 = 800.0;
const HEIGHT: f64 = 450.0;
/// The edges of the plot within the picture.
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 70.0;
const BOTTOM: f64 = HEIGHT - 55.0;

/// Longer runs are drawn as the means of runs of steps, inside a band from the least to the greatest.
const MOST_POINTS: usize = 350;
/// Up to this many points get a dot each.
const MOST_DOTS: usize = 50;
const LONGEST_TITLE: usize = 64;

const TRAINING_COLOUR: &str = "#1f6fb2";
const EVALUATION_COLOUR: &str = "#d1600a";

/// A step and its loss.
type Point = (f64, f64);

/// It displays as the picture's source.
#[derive(Debug)]
pub(crate) struct Curve {
    title: String,
    training: Vec<Point>,
    evaluation: Vec<Point>,
    last_step: u64,
}

impl Curve {
    pub(crate) fn new(title: &str) -> Self {
        Self { title: escape(title), training: Vec::new(), evaluation: Vec::new(), last_step: 0 }
    }

    /// Takes the losses among a step's `scalars`.
    pub(crate) fn add(&mut self, step: u64, scalars: &[Scalar]) {
        for &(series, value) in scalars {
            match series {
                Scalars::LOSS => self.training.push((step as f64, value)),
                Scalars::EVAL_LOSS => self.evaluation.push((step as f64, value)),
                _ => {}
            }
        }
        self.last_step = self.last_step.max(step);
    }
}

impl Display for Curve {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let losses = range(self.training.iter().chain(&self.evaluation)).unwrap_or((0.0, 1.0));
        let x = Axis::new((0.0, self.last_step as f64), 1.0, (LEFT, RIGHT));
        let y = Axis::new(losses, (losses.1.abs() * 1e-3).max(1e-6), (BOTTOM, TOP));

        writeln!(
            f,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13" fill="#333">"##
        )?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        writeln!(f, r#"<text x="{LEFT}" y="28" font-size="16" font-weight="bold">{}</text>"#, self.title)?;
        for (at, label) in y.ticks() {
            writeln!(f, r##"<path d="M{LEFT} {at:.1}H{RIGHT}" stroke="#e3e3e3"/>"##)?;
            writeln!(f, r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#, LEFT - 8.0, at + 4.0)?;
        }
        for (at, label) in x.ticks() {
            writeln!(f, r##"<path d="M{at:.1} {BOTTOM}v5" stroke="#999"/>"##)?;
            writeln!(f, r#"<text x="{at:.1}" y="{}" text-anchor="middle">{label}</text>"#, BOTTOM + 20.0)?;
        }
        let (middle, foot) = ((LEFT + RIGHT) / 2.0, HEIGHT - 12.0);
        writeln!(f, r#"<text x="{middle}" y="{foot}" text-anchor="middle">step</text>"#)?;

        let lines = [
            ("training", &self.training, TRAINING_COLOUR, LEFT),
            ("evaluation", &self.evaluation, EVALUATION_COLOUR, middle),
        ];
        for (name, points, colour, left) in lines {
            let Some((step, loss)) = points.last() else { continue };
            writeln!(f, r#"<g id="{name}" fill="{colour}">"#)?;
            let loss = if *loss < 1e5 { format!("{loss:.4}") } else { format!("{loss:.3e}") };
            writeln!(f, r#"<text x="{left}" y="52">{name} loss: {loss} at step {step}</text>"#)?;
            draw(f, points, colour, |(step, loss)| (x.place(step), y.place(loss)))?;
            writeln!(f, "</g>")?;
        }
        if self.training.is_empty() {
            writeln!(f, r#"<text x="{LEFT}" y="52">no step has a finite training loss</text>"#)?;
        }
        writeln!(f, "</svg>")
    }
}

fn draw(
    f: &mut Formatter<'_>,
    points: &[Point],
    colour: &str,
    place: impl Fn(Point) -> Point,
) -> fmt::Result {
    let (mut line, mut lows, mut highs) = (Vec::new(), Vec::new(), Vec::new());
    for run in points.chunks(points.len().div_ceil(MOST_POINTS)) {
        let mean = |part: fn(&Point) -> f64| run.iter().map(part).sum::<f64>() / run.len() as f64;
        let (step, (low, high)) = (mean(|point| point.0), range(run.iter()).unwrap_or_default());
        line.push(place((step, mean(|point| point.1))));
        lows.push(place((step, low)));
        highs.push(place((step, high)));
    }
    let list = |points: &[Point]| points.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect::<String>();
    if line.len() < points.len() {
        highs.reverse();
        writeln!(f, r#"<polygon points="{}{}" opacity="0.2"/>"#, list(&lows), list(&highs))?;
    }
    let style = format!(r#"fill="none" stroke="{colour}" stroke-width="1.6" stroke-linejoin="round""#);
    writeln!(f, r#"<polyline points="{}" {style}/>"#, list(&line))?;
    let mut dots = line.iter().filter(|_| points.len() <= MOST_DOTS);
    dots.try_for_each(|(x, y)| writeln!(f, r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.6"/>"#))
}

/// The least and the greatest loss.
fn range<'a>(points: impl Iterator<Item = &'a Point>) -> Option<(f64, f64)> {
    points.map(|point| (point.1, point.1)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// A scale that starts and ends on a tick.
struct Axis {
    /// The distance between ticks: 1, 2 or 5 times a power of ten.
    unit: f64,
    /// The first and the last tick, in units.
    first: i64,
    last: i64,
    pixels: (f64, f64),
}

impl Axis {
    /// Covers `low` to `high` with at most about eight ticks, no closer than `finest`.
    fn new((low, high): (f64, f64), finest: f64, pixels: (f64, f64)) -> Self {
        let least = ((high - low) / 8.0).max(finest);
        let power = 10f64.powf(least.log10().floor());
        let unit = power * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= least).unwrap_or(10.0);
        let first = (low / unit).floor() as i64;
        Self { unit, first, last: ((high / unit).ceil() as i64).max(first + 1), pixels }
    }

    fn place(&self, value: f64) -> f64 {
        let share = (value / self.unit - self.first as f64) / (self.last - self.first) as f64;
        self.pixels.0 + share * (self.pixels.1 - self.pixels.0)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.unit.log10()).ceil().max(0.0) as usize;
        (self.first..=self.last).map(|tick| tick as f64 * self.unit).map(move |value| {
            (
                self.place(value),
                if value < 1e7 { format!("{value:.decimals$}") } else { format!("{value:.2e}") },
            )
        })
    }
}

/// The end of `text`, where a path has its name, as XML character data.
fn escape(text: &str) -> String {
    let excess = text.chars().count().saturating_sub(LONGEST_TITLE);
    let mut escaped = String::from(if excess > 0 { "…" } else { "" });
    for letter in text.chars().skip(excess) {
        match letter {
            '&' => escaped += "&amp;",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            // XML has no way to write these.
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            _ => escaped.push(letter),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picture(losses: impl IntoIterator<Item = f64>) -> String {
        let mut curve = Curve::new("model");
        losses.into_iter().zip(1..).for_each(|(loss, step)| curve.add(step, &[(Scalars::LOSS, loss)]));
        curve.to_string()
    }

    fn points(picture: &str, shape: &str) -> Vec<Point> {
        let list = picture.split_once(&format!("<{shape} points=\"")).unwrap().1.split('"').next().unwrap();
        let pairs = list.split_whitespace().map(|pair| pair.split_once(',').unwrap());
        pairs.map(|(x, y)| (x.parse().unwrap(), y.parse().unwrap())).collect()
    }

    #[test]
    fn points_lie_where_the_axes_say() {
        let picture = picture([4.0, 3.0, 0.0, 2.0]);
        assert_eq!(
            points(&picture, "polyline"),
            [(245.0, TOP), (420.0, 151.2), (595.0, BOTTOM), (RIGHT, 232.5)]
        );
        assert!(picture.contains(r#"y="236.5" text-anchor="end">2.0<"#), "{picture}");
        assert!(picture.contains(r#"x="595.0" y="415" text-anchor="middle">3<"#), "{picture}");
    }

    #[test]
    fn any_losses_stay_inside_the_plot() {
        for losses in [&[0.0][..], &[5.5; 3], &[1e-30, 2e-30], &[2.0, 3e38], &[3e38], &[1.0, 1.0 + 1e-15]] {
            let points = points(&picture(losses.iter().copied()), "polyline");
            assert_eq!(points.len(), losses.len());
            let is_inside = |(x, y): &Point| (LEFT..=RIGHT).contains(x) && (TOP..=BOTTOM).contains(y);
            assert!(points.iter().all(is_inside), "{losses:?}: {points:?}");
        }
        assert!(picture([]).contains("no step has a finite"));
    }

    #[test]
    fn a_long_run_makes_a_small_picture_that_keeps_its_spikes() {
        let picture = picture((0..200_000).map(|step| if step == 777 { 8.0 } else { 1.0 }));
        assert!(picture.len() < 20_000);
        assert_eq!(points(&picture, "polygon").iter().filter(|point| point.1 == TOP).count(), 1);
    }
}
