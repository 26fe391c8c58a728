"""Workbooks, as three libraries write them. A text such as #N/A becomes an error cell."""

import io
import zipfile
from dataclasses import dataclass
from datetime import date, timedelta

import openpyxl
import xlwt
from odf import namespaces, opendocument, style, table, text
from openpyxl.utils.datetime import MAC_EPOCH
from openpyxl.worksheet.table import Table

KINDS = ["xlsx", "xls", "ods"]
_CALC = "urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"
namespaces.nsdict[_CALC] = "calcext"


@dataclass
class Formatted:
    """A number with a number format, for .xlsx and .xls."""

    number: float
    format: str


def workbook(rows, kind="xlsx", is_1904=False, tables=(), **more_sheets):
    """`tables` are pairs of a range of the first sheet and its count of totals rows."""
    book = {"xlsx": _xlsx, "xls": _xls, "ods": _ods}[kind]({"First": rows} | more_sheets, is_1904)
    for number, (cells, totals) in enumerate(tables, 1):
        book["First"].add_table(Table(displayName=f"T{number}", ref=cells, totalsRowCount=totals))
    book.save(out := io.BytesIO())
    return out.getvalue()


def edited(data, part, old, new):
    """The same .xlsx or .ods with a text replaced in one part, as another program writes it."""
    out = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(data)) as source,
        zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target,
    ):
        assert old.encode() in source.read(part)
        for name in source.namelist():
            content = source.read(name)
            target.writestr(
                name, content.replace(old.encode(), new.encode()) if name == part else content
            )
    return out.getvalue()


def _xlsx(sheets, is_1904):
    book = openpyxl.Workbook()
    book.remove(book.active)
    if is_1904:
        book.epoch = MAC_EPOCH
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for line, row in enumerate(rows, 1):
            for at, value in enumerate(row, 1):
                if isinstance(value, Formatted):
                    sheet.cell(line, at, value.number).number_format = value.format
                elif value is not None:
                    sheet.cell(line, at, value)
    return book


def _xls(sheets, is_1904):
    book = xlwt.Workbook()
    book.dates_1904 = is_1904
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        sheet.visibility = int(name == "hidden")
        for line, row in enumerate(rows):
            for at, value in enumerate(row):
                if value is not None:
                    _write_xls_cell(sheet.row(line), at, value)
    return book


def _write_xls_cell(row, at, value):
    if isinstance(value, timedelta):
        value = Formatted(value / timedelta(days=1), "[h]:mm:ss")
    if isinstance(value, Formatted):
        row.write(at, value.number, xlwt.easyxf(num_format_str=value.format))
    elif isinstance(value, date):
        row.write(at, value, xlwt.easyxf(num_format_str="yyyy-mm-dd hh:mm"))
    elif str(value).startswith("#"):
        row.set_cell_error(at, "#N/A!" if value == "#N/A" else value)
    elif str(value).startswith("="):
        row.write(at, xlwt.Formula(value[1:]))
    else:
        row.write(at, value)


def _ods(sheets, is_1904):
    book = opendocument.OpenDocumentSpreadsheet()
    if is_1904:
        book.spreadsheet.addElement(settings := table.CalculationSettings())
        settings.addElement(day_zero := table.NullDate())
        day_zero.setAttrNS(namespaces.TABLENS, "date-value", "1904-01-01")
    book.automaticstyles.addElement(hidden := style.Style(name="unseen", family="table"))
    hidden.addElement(style.TableProperties(display="false"))
    for name, rows in sheets.items():
        book.spreadsheet.addElement(sheet := table.Table(name=name))
        if name == "hidden":
            sheet.setAttribute("stylename", hidden)
        for row in rows:
            sheet.addElement(line := table.TableRow())
            for value in row or [None]:
                line.addElement(_ods_cell(value))
    return book


def _ods_cell(value):
    if value is None:
        return table.TableCell()
    if isinstance(value, bool):
        return table.TableCell(valuetype="boolean", booleanvalue=value)
    if isinstance(value, date):
        return table.TableCell(valuetype="date", datevalue=value.isoformat())
    if isinstance(value, timedelta):
        minutes = abs(value) // timedelta(minutes=1)
        sign = "-" if value < timedelta() else ""
        span = f"{sign}PT{minutes // 60:02}H{minutes % 60:02}M00S"
        return table.TableCell(valuetype="time", timevalue=span)
    if str(value).startswith("="):
        return table.TableCell(formula=f"of:{value}")
    if not isinstance(value, str):
        return table.TableCell(valuetype="float", value=value)
    cell = table.TableCell(valuetype="string")
    if value.startswith("#"):  # As LibreOffice saves it.
        cell.setAttrNS(namespaces.OFFICENS, "string-value", "")
        cell.setAttrNS(_CALC, "value-type", "error")
    cell.addElement(text.P(text=value))
    return cell
