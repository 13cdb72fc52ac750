"""From a rank's print to the page.

    rank_capture -> pipe -> transcript (screen, metrics) -> merge -> html_page -> views

`html_page` draws with `html_log`, `ansi`, `html_displays` and `chart`. `views` chooses `notebook_view` (with
`view.js`), `widget_view` or `text_view`. `rank_widgets` are copied into a `widget_mirror`, as `front_widget`s.
"""
