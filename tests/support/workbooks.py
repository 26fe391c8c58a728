"""Workbooks, as three libraries write them. A text such as #N/A becomes an error cell."""

import io
from datetime import date

import openpyxl
import xlwt
from odf import namespaces, opendocument, table, text

KINDS = ["xlsx", "xls", "ods"]
_CALC = "urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"
namespaces.nsdict[_CALC] = "calcext"


def workbook(rows, kind="xlsx", **more_sheets):
    out = io.BytesIO()
    {"xlsx": _xlsx, "xls": _xls, "ods": _ods}[kind]({"First": rows} | more_sheets).save(out)
    return out.getvalue()


def _xlsx(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    return book


def _xls(sheets):
    book, dated = xlwt.Workbook(), xlwt.easyxf(num_format_str="yyyy-mm-dd hh:mm")
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        for line, row in enumerate(rows):
            for at, value in ((at, value) for at, value in enumerate(row) if value is not None):
                if str(value).startswith("#"):
                    sheet.row(line).set_cell_error(at, value + "!" * (value == "#N/A"))
                else:
                    sheet.write(line, at, value, *[dated] * isinstance(value, date))
    return book


def _ods(sheets):
    book = opendocument.OpenDocumentSpreadsheet()
    for name, rows in sheets.items():
        book.spreadsheet.addElement(sheet := table.Table(name=name))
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
    if not isinstance(value, str):
        return table.TableCell(valuetype="float", value=value)
    cell = table.TableCell(valuetype="string")
    if value.startswith("#"):  # As LibreOffice saves it.
        cell.setAttrNS(namespaces.OFFICENS, "string-value", "")
        cell.setAttrNS(_CALC, "value-type", "error")
    cell.addElement(text.P(text=value))
    return cell
