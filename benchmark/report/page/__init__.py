"""The HTML report. Python computes its content, and page.js renders it."""
