"""The request pipeline: preprocess, collate, run a session, postprocess.

`--data` scores this code, and a bundle contains a copy of it. It therefore uses relative imports only, imports nothing
else of the project, and imports no ML framework for a text model.
"""
