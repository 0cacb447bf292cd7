//! The charts that have a row for each ratio or arm, as SVG.

use std::ops::Range;

use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::compare::statistics::{Estimate, Verdict};
use crate::report::plots::{AXIS_HEIGHT, Drawn, FONT, GRID, colour, extent, svg, tick};
use nvmerail_proto::limits::narrow;

const UNSURE: RGBColor = RGBColor(150, 155, 162);
const ROW_HEIGHT: u32 = 22;
/// Of a label's character, at most.
const CHARACTER_WIDTH: usize = 7;

type Rows<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

/// A chart with a labelled row at each of the heights 0, -1, -2 and so on.
fn rows(
    labels: &[&str],
    across: Range<f64>,
    axis: (&str, &dyn Fn(&f64) -> String),
    draw: impl FnOnce(&mut Rows<'_, '_>) -> Drawn,
) -> String {
    let widest = labels.iter().map(|label| label.chars().count()).max().unwrap_or(0);
    let (margin, count): (u32, u32) = (narrow(widest * CHARACTER_WIDTH + 16), narrow(labels.len()));
    svg((1060, count * ROW_HEIGHT + AXIS_HEIGHT + 8), |area| {
        let mut chart = ChartBuilder::on(area);
        chart.margin_left(margin).margin_right(24).margin_top(8).x_label_area_size(AXIS_HEIGHT);
        let mut chart = chart.build_cartesian_2d(across.clone(), 0.5 - f64::from(count)..0.5)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh()
            .max_light_lines(1)
            .light_line_style(TRANSPARENT)
            .bold_line_style(GRID)
            .label_style(FONT);
        mesh.x_desc(axis.0).x_label_formatter(axis.1).draw()?;
        for (row, label) in labels.iter().enumerate() {
            let (x, y) = chart.backend_coord(&(across.start, -(row as f64)));
            area.draw_text(
                label,
                &TextStyle::from(FONT).pos(Pos::new(HPos::Right, VPos::Center)),
                (x - 8, y),
            )?;
        }
        draw(&mut chart)
    })
}

/// On a logarithmic axis, so that half and twice lie equally far from 1. A wide interval runs off it.
pub fn intervals(estimates: &[(String, Estimate)], unit: &str) -> String {
    let centres = extent(estimates.iter().map(|(_, found)| found.ratio.log2()).chain([0.0]));
    let ends = extent(estimates.iter().flat_map(|(_, found)| [found.low.log2(), found.high.log2(), 0.0]));
    let across = ends.start.max(centres.start - 1.0) - 0.05..ends.end.min(centres.end + 1.0) + 0.05;
    let labels: Vec<_> = estimates.iter().map(|(label, _)| label.as_str()).collect();
    let decimals = if across.end - across.start < 0.5 { 3 } else { 2 };
    rows(&labels, across.clone(), (unit, &|log| format!("{:.decimals$}x", log.exp2())), |chart| {
        chart.draw_series([PathElement::new([(0.0, 0.5), (0.0, 0.5 - labels.len() as f64)], BLACK)])?;
        for (row, (_, found)) in estimates.iter().enumerate() {
            let at = |ratio: f64| (ratio.log2().clamp(across.start, across.end), -(row as f64));
            let colour = if found.verdict == Verdict::Inconclusive { UNSURE } else { colour(0) };
            chart.draw_series([PathElement::new([at(found.low), at(found.high)], colour.stroke_width(3))])?;
            chart.draw_series([Circle::new(at(found.ratio), 5, colour.filled())])?;
        }
        Ok(())
    })
}

/// A bar for each row, with its parts in the palette's order.
pub fn stacks(bars: &[(String, Vec<f64>)], unit: &str) -> String {
    let longest = extent(bars.iter().map(|(_, parts)| parts.iter().sum())).end;
    let labels: Vec<_> = bars.iter().map(|(label, _)| label.as_str()).collect();
    rows(&labels, 0.0..(longest * 1.03).max(1e-9), (unit, &|&value| tick(value)), |chart| {
        for (row, (_, parts)) in bars.iter().enumerate() {
            let (height, mut end) = (-(row as f64), 0.0);
            chart.draw_series(parts.iter().enumerate().map(|(index, part)| {
                end += part;
                Rectangle::new([(end - part, height + 0.36), (end, height - 0.36)], colour(index).filled())
            }))?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::plots::lines;

    #[test]
    fn a_single_point_a_zero_or_a_boundless_interval_still_makes_a_chart() {
        let mut charts = Vec::new();
        for (value, logarithmic) in
            [0.0, 1.0, 1e12].into_iter().flat_map(|value| [(value, false), (value, true)])
        {
            charts.push(lines(
                ("depth", &["1".to_owned()]),
                &[vec![Some(value)], vec![None]],
                "unit",
                logarithmic,
            ));
            charts.push(stacks(&[("row".to_owned(), vec![value, 0.0])], "unit"));
        }
        for pairs in [[(1.0, 1.0); 2], [(1.0, 1e-30), (1.0, 1e30)]] {
            charts.push(intervals(&[("row".to_owned(), Estimate::of(pairs).unwrap())], "unit"));
        }
        assert!(charts.iter().all(|chart| chart.contains("unit") && !chart.contains("NaN")));
    }
}
