"""From a rank's print to the page.

    rank_capture -> pipe -> transcript -> screen -> merge -> html_page -> views: live_widget, saved HTML or text

`html_page` draws with `ansi`, `html_displays` and `chart`. `rank_widgets` are copied into a `widget_mirror`.
"""
